"""The flat graph: what stands between terms and whatever runs, exports or differentiates them."""
