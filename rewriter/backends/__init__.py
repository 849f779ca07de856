"""What runs or exports the graph."""
