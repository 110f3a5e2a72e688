"""What a program needs in order to be tuned: recording its calls, and `@tunable`."""
