"""What is going wrong in a run, and why it learned what it did."""
