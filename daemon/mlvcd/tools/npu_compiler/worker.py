"""Runs in the toolkit's environment, where mlvcd is not installed: worker.py GRAPH.onnx OUT.rknn STAMP"""

import sys
from typing import Any
from unittest.mock import MagicMock


def build_graph(graph_path: str, stamp: str) -> Any:
    # The toolkit imports PyTorch for its quantiser and its other front ends, which are not used here.
    torch = MagicMock()
    sys.modules.update(dict.fromkeys(["torch", "torch.nn", "torch.nn.functional"], torch))
    from rknn.api import RKNN

    torch.reset_mock()
    compiler = RKNN(verbose=True)  # for the table of layers
    if (
        compiler.config(target_platform="rk3588", single_core_mode=True, custom_string=stamp)
        or compiler.load_onnx(graph_path)
        or compiler.build(do_quantization=False)
    ):
        sys.exit("the toolkit rejected the graph")
    if torch.mock_calls:
        sys.exit("the toolkit needs PyTorch for this graph")
    return compiler


if __name__ == "__main__":
    _, graph_path, output_path, stamp = sys.argv
    if build_graph(graph_path, stamp).export_rknn(output_path):
        sys.exit("the toolkit could not write the build")
