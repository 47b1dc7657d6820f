"""What can be learned or taken from a stored run, and how it reads in words."""
