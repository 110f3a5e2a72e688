from tuner.cli.main import main

if __name__ == "__main__":
    main(prog_name="python -m tuner")
