"""The models, rewritten in ttnn ops."""
