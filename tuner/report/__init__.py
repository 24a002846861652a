"""Pictures of what tuning has found, and the page that holds them."""
