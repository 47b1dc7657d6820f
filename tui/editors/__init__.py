"""The dialog that edits rewards (`e`), and its preview on the stored groups."""
