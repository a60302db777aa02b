"""Child processes, their time limits, and admission by memory."""
