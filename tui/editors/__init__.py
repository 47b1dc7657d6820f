"""The dialogs that edit rewards (`e`) and live settings (`s`)."""
