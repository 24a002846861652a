"""The back end of `torch.compile`, from top to bottom.

1. AOTAutograd traces the forward and the backward graph, in operators of Core ATen (`backend`,
   `decompositions`). They are free of mutation, and each node knows its shape and dtype.
2. At a graph's first call, `importer` has each node's converter (`operators`) declare it as
   tensors. What has none stays with PyTorch, and cuts the graph into segments.
3. The model compiler makes an engine of each segment (`segment`), as it would of an ONNX model.
   `arguments` and `sizes` say how tensors and symbolic integers get there.
4. `stitching` writes the Python function that calls those engines, and PyTorch between them.
"""
