"""The built-in networks, and how any network is called."""
