"""Runs in the toolkit's environment: simulate.py WORKER.py GRAPH.onnx SOCKET serves the simulator."""

import pickle
import runpy
import socket
import sys

import numpy as np

_, worker, graph, address = sys.argv
simulator = runpy.run_path(worker)["build_graph"](graph, "simulated")
assert simulator.init_runtime() == 0
with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rwb") as stream:
    connection.connect(address)
    while stream.peek(1):  # bytes and shapes, since the two versions of NumPy do not share pickles
        inputs = [np.frombuffer(data, np.float32).reshape(shape) for data, shape in pickle.load(stream)]
        outputs = simulator.inference(inputs, data_format=["nchw"] * len(inputs))
        pickle.dump([(output.astype(np.float32).tobytes(), output.shape) for output in outputs], stream)
        stream.flush()
