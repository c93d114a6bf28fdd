"""ONNX export. Only `files.py` and `checking.py` need the ONNX packages."""
