"""Record what a model does with ttnn's tracer, count its FLOPs, and draw its graph."""
