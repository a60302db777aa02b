"""Send artifacts that passed to a folder, S3 or the Hugging Face Hub."""
