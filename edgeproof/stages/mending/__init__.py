"""From a failed gate to a file that passes, or else to the user's next step."""
