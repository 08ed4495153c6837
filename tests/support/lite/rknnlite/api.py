"""A fake of rknn-toolkit-lite2, whose wheels are aarch64-only. It reproduces the real package's defects."""

import json
import logging
from ctypes import CDLL, Structure, byref, c_int32, c_uint8, c_uint32, c_void_p
from pathlib import Path
from types import SimpleNamespace

import numpy as np

del logging._nameToLevel["INFO"]
logging.addLevelName(logging.INFO, "I")


class RKNNRuntime:
    def _get_rknn_api_lib_path(self):
        return "/usr/lib/librknnrt.so"


rknn_runtime = SimpleNamespace(RKNNRuntime=RKNNRuntime)


class Input(Structure):
    _fields_ = (
        *(("index", c_uint32), ("buffer", c_void_p), ("size", c_uint32)),
        *(("pass_through", c_uint8), ("type", c_int32), ("format", c_int32)),
    )


class Output(Structure):
    _fields_ = (
        *(("want_float", c_uint8), ("preallocated", c_uint8)),
        *(("index", c_uint32), ("buffer", c_void_p), ("size", c_uint32)),
    )


class RKNNLite:
    def load_rknn(self, path):
        self.content = Path(path).read_bytes()
        summary = json.loads(self.content[64 + int.from_bytes(self.content[16:24], "little") + 8 :])
        self.shapes = [tensor["size"][1:] for tensor in summary["norm_tensor"][summary["input_num"] :]]
        return 0

    def init_runtime(self, core_mask):
        self.library, self.context = CDLL(RKNNRuntime()._get_rknn_api_lib_path()), c_void_p()
        if self.library.rknn_init(byref(self.context), self.content, len(self.content), 0, None):
            return -1
        return self.library.rknn_set_core_mask(self.context, core_mask)

    def inference(self, inputs, data_format):
        assert set(data_format) == {"nhwc"}
        input_structs = [
            Input(n, x.ctypes.data, x.nbytes, 0, x.dtype == np.float16, 1) for n, x in enumerate(inputs)
        ]
        if self.library.rknn_inputs_set(
            self.context, len(input_structs), (Input * len(input_structs))(*input_structs)
        ):
            return None
        self.library.rknn_run(self.context, None)  # the status is ignored
        results = [np.empty((1, *shape), np.float32) for shape in self.shapes]
        output_structs = [Output(1, 1, n, x.ctypes.data) for n, x in enumerate(results)]
        self.library.rknn_outputs_get(
            self.context, len(output_structs), (Output * len(output_structs))(*output_structs), None
        )
        return results
