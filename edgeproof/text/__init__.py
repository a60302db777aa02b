"""Make users' and models' text safe to print, store and publish."""
