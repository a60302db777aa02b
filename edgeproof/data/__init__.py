"""Users' own rows, for calibration and evaluation."""
