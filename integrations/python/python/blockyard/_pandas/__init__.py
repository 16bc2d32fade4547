"""pandas frames as Arrow streams. `docs/formats.md` defines the layout."""
