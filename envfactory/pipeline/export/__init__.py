"""A frozen pipeline as ONNX graphs. The modules here need the extra `onnx`."""
