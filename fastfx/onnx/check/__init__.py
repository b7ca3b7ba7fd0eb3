"""`--check`: do a model and its result give the same outputs under onnxruntime?"""
