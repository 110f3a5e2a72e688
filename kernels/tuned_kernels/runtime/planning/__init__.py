"""How a call becomes a plan: dispatch, guards, and looking at a call without running it."""
