"""Users' own rows, for calibration, evaluation and tasks."""
