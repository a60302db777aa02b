"""What each stage does, inside its child process. `table.py` lists them."""
