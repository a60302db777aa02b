"""Each family's layers, from token ids to a vector for each token."""
