"""What runs inside the recorded program, where it is copied as `_tracegraph_agent`.

It runs on the program's Python, 3.8 or later, and imports only the standard library and itself.
PyTorch is handed to it once the program has imported that.
"""
