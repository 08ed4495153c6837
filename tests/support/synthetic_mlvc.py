"""Synthetic versions of Microsoft's files: checkpoints, and graphs in the form that their exporter writes.

`ExportedGraph` implements the published description independently, and shares no layer code with mlvcd.
"""

import hashlib
import io
import json
import pickle
import struct
import sys
import tarfile
import zipfile
from collections import OrderedDict
from functools import cache
from types import ModuleType
from unittest import mock

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from mlvcd.model.mlvc.build import convert_checkpoint
from mlvcd.model.mlvc.folding import fold_weights
from mlvcd.model.mlvc.layout import VARIANTS, get_checkpoint_shapes
from mlvcd.model.mlvc.tables import split_tables

VARIANTS_BY_NAME = {variant.name: variant for variant in VARIANTS}


def _generate_weights(variant, rng, scale):
    weights = {}
    for name, shape in get_checkpoint_shapes(variant).items():
        if name.endswith(".weight"):
            weights[name] = rng.standard_normal(shape, np.float32) * scale / np.sqrt(np.prod(shape[1:]))
        elif name.startswith("q_") or ".alpha" in name:
            weights[name] = rng.uniform(0.2, 0.6, shape) if ".alpha" in name else rng.uniform(0.9, 1.1, shape)
        else:
            weights[name] = rng.normal(0, 0.1 * scale, shape)
    weights["q_encoder"] *= np.geomspace(4, 40, 72)[:, None, None, None]
    # Models keep fp16 weights, and a random network amplifies the rounding error.
    return {name: array.astype(np.float16).astype(np.float32) for name, array in weights.items()}


def _create_dct_basis(count):
    """Return the `count` lowest-frequency 8x8 DCT basis functions over Y, U and V, favouring Y."""
    basis = np.cos(np.pi * np.outer(np.arange(8), np.arange(8) + 0.5) / 8) / 2
    basis[0] /= np.sqrt(2)
    order = sorted(np.ndindex(3, 8, 8), key=lambda c: (c[1] + c[2]) * (2 if c[0] else 1))[:count]
    return np.array([np.einsum("p,r,c->prc", np.eye(3)[p], basis[r], basis[c]).ravel() for p, r, c in order])


@cache
def create_checkpoint(name, working=False):
    """Return random weights that give nonzero symbols, or if `working`, a DCT codec plus slight noise."""
    variant = VARIANTS_BY_NAME[name]
    weights = _generate_weights(variant, np.random.default_rng(0), 0.002 if working else 0.7)
    if working:
        count, gain = variant.latent // 4, np.geomspace(4, 40, 72)[:, None, None, None]
        basis, indices = _create_dct_basis(count), np.arange(count)
        weights["encoder.conv1.weight"][:count, :, 0, 0] += basis
        weights["recon_generation_net.head.weight"][:, :count, 0, 0] += basis.T
        for layer in ("encoder.conv2.0", "decoder.conv1.0", "recon_generation_net.conv.0"):
            weights[f"{layer}.adaptor.weight"][indices, indices] += 1
        for row, column in np.ndindex(2, 2):
            weights["encoder.down.weight"][4 * indices + 2 * row + column, indices, 1 + row, 1 + column] += 1
        weights["decoder.up.conv.0.weight"][np.arange(4 * count), np.arange(4 * count), 1, 1] += 1
        weights["decoder.conv2.weight"][indices, indices] += 1
        weights["decoder.conv2.bias"][variant.feature :] = np.repeat([-12, 12], variant.feature)
        weights["q_encoder"][:], weights["q_decoder"][:], weights["q_recon"][:] = gain, 1 / gain, 1
    return weights


@cache
def create_mlvc_model(name, working=False):
    return convert_checkpoint(create_checkpoint(name, working))


def save_checkpoint(path, state):
    """Write the format of `torch.save`. Each array in `state` becomes a tensor."""
    torch, utils, storages = ModuleType("torch"), ModuleType("torch._utils"), []
    torch.FloatStorage = type("FloatStorage", (), {"__module__": "torch"})
    utils._rebuild_tensor_v2 = type("_rebuild_tensor_v2", (), {"__module__": "torch._utils"})

    class Pickler(pickle.Pickler):
        def reducer_override(self, array):
            if not isinstance(array, np.ndarray):
                return NotImplemented
            strides = tuple(stride // 4 for stride in np.ascontiguousarray(array).strides)
            return utils._rebuild_tensor_v2, (
                memoryview(array.tobytes()),
                0,
                array.shape,
                strides,
                False,
                OrderedDict(),
            )

        def persistent_id(self, data):
            if isinstance(data, memoryview):
                storages.append(data)
                return "storage", torch.FloatStorage, str(len(storages) - 1), "cpu", len(data) // 4
            return None

    with mock.patch.dict(sys.modules, {"torch": torch, "torch._utils": utils}):
        Pickler(pickled := io.BytesIO(), 2).dump(state)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickled.getvalue())
        for key, data in enumerate(storages):
            archive.writestr(f"archive/data/{key}", bytes(data))
    return path


class ExportedGraph:
    """One graph at one size. If `generic`, it has the exporter's rewrites, and fp16."""

    def __init__(self, name, role, size, generic=False):
        self.variant, self.generic, self.dtype = (
            VARIANTS_BY_NAME[name],
            generic,
            np.float16 if generic else np.float32,
        )
        self.weights = (
            fold_weights(self.variant, create_checkpoint(name)) if generic else create_checkpoint(name)
        )
        self.nodes, self.constants, self.inputs, self.outputs = [], [], [], {}
        self.rows, self.columns = size[1] // 16, size[0] // 16
        self.add_frame(role)
        for output, value in self.outputs.items():
            self.nodes.append(helper.make_node("Identity", [value], [output]))
        outputs = [helper.make_empty_tensor_value_info(output) for output in self.outputs]
        graph = helper.make_graph(self.nodes, role, self.inputs, outputs, self.constants)
        self.model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)

    def op(self, kind, *inputs, outputs=1, **attributes):
        inputs = [x if isinstance(x, str) else self.add_constant(x) for x in inputs]
        names = [f"v{len(self.nodes)}.{n}" for n in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names[0] if outputs == 1 else names

    def add_constant(self, value):
        array = np.asarray(value)
        array = array if array.dtype == np.int64 else array.astype(self.dtype)
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def add_input(self, name, channels, scale):
        shape = [1, channels, -(-16 * self.rows // scale), -(-16 * self.columns // scale)]
        self.inputs.append(
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype)), shape)
        )
        return name

    def conv(self, layer, x, stride=1, rows=slice(None), columns=slice(None)):
        weight, bias = self.weights[f"{layer}.weight"][rows][:, columns], self.weights[f"{layer}.bias"][rows]
        group, pads = len(weight) if weight.shape[1] == 1 else 1, [int(weight.shape[2] == 3)] * 4
        return self.op("Conv", x, weight, bias, strides=[stride] * 2, pads=pads, group=group)

    def upsample(self, layer, x, factor, transform=lambda x: x):
        order = np.arange(len(self.weights[f"{layer}.bias"])).reshape(-1, factor**2).T.ravel()
        y = transform(self.conv(layer, x, rows=order if self.generic else slice(None)))
        return self.op("DepthToSpace", y, blocksize=factor, mode="DCR" if self.generic else "CRD")

    def split(self, x, parts):
        return self.op("Split", x, outputs=parts, axis=1, num_outputs=parts)

    def add_block(self, name, x, has_skip=False):
        def apply_alpha(alpha, y):
            return y if self.generic else self.op("Mul", y, self.weights[f"{name}.{alpha}"])

        a = self.conv(f"{name}.adaptor", x) if f"{name}.adaptor.bias" in self.weights else x
        inner = self.conv(f"{name}.dc.2", self.op("LeakyRelu", self.conv(f"{name}.dc.0", a), alpha=0.01))
        u, half = (
            self.op("Add", a, apply_alpha("alpha1", self.conv(f"{name}.dc.3", inner))),
            len(self.weights[f"{name}.ffn.0.bias"]) // 2,
        )
        if self.generic:
            value, gate = (
                self.conv(f"{name}.ffn.0", u, rows=part) for part in (slice(half, None), slice(half))
            )
        else:
            gate, value = self.split(self.conv(f"{name}.ffn.0", u), 2)
        out = self.op(
            "Add",
            u,
            apply_alpha(
                "alpha2", self.conv(f"{name}.ffn.2", self.op("Mul", self.op("Clip", gate, 0.0, 1.0), value))
            ),
        )
        return self.op("Add", out, a) if has_skip else out

    def add_blocks(self, name, x, count):
        for number in range(count):
            x = self.add_block(f"{name}.{number}", x)
        return x

    def apply_gain(self, name, x):
        return self.op("Mul", x, self.op("Gather", self.weights[name], "q_index_shifted"))

    def cat(self, *parts):
        return self.op("Concat", *parts, axis=1)

    def add_encoder(self, context):
        x = self.add_input("x", 3, 1)
        if self.generic:
            cells = self.op("SpaceToDepth", x, blocksize=8)
            e = self.conv("encoder.conv1", cells, columns=np.arange(192).reshape(3, 64).T.ravel())
        else:
            cells = self.op("Reshape", self.op("Sub", x, 0.5), [3, 2 * self.rows, 8, 2 * self.columns, 8])
            cells = self.op(
                "Reshape", self.op("Transpose", cells, perm=[0, 2, 4, 1, 3]), [1, 192, 2 * self.rows, -1]
            )
            e = self.conv("encoder.conv1", cells)
        hidden = self.add_block("encoder.conv3", self.add_blocks("encoder.conv2", self.cat(e, context), 2))
        y = self.conv("encoder.down", self.apply_gain("q_encoder", hidden), 2)
        z = self.op(
            "Pad",
            y,
            [0] * 6 + [-self.rows % self.variant.cell, -self.columns % self.variant.cell],
            mode="edge",
        )
        if self.variant.name == "mlvc":
            z = self.add_block("hyper_encoder.conv.0", z)
            for n in (1, 2, 3):
                z = self.add_block(
                    f"hyper_encoder.conv.{n}.conv", self.conv(f"hyper_encoder.conv.{n}.down", z, 2), True
                )
        elif self.generic:
            z = self.conv("hyper_encoder", z, 4)
        else:
            z = self.conv("hyper_encoder.conv.1", self.conv("hyper_encoder.conv.0", z, 2), 2)
        return y, self.op("Round", z)

    def add_hyperprior(self, z):
        if self.variant.name == "mlvc":
            for n in range(3):
                z = self.add_block(
                    f"hyper_decoder.conv.{n}.conv",
                    self.upsample(f"hyper_decoder.conv.{n}.up.conv.0", z, 2),
                    True,
                )
            z = self.add_block("hyper_decoder.conv.3", z)
        elif self.generic:
            z = self.upsample("hyper_decoder", z, 4)
        else:
            z = self.upsample(
                "hyper_decoder.conv.1.conv.0", self.upsample("hyper_decoder.conv.0.conv.0", z, 2), 2
            )
        return self.op("Slice", z, [0, 0], [self.rows, self.columns], [2, 3])

    def add_frame(self, role):
        v, op = self.variant, self.op
        self.inputs.append(helper.make_tensor_value_info("q_index_shifted", TensorProto.INT32, [1]))
        f, memory = self.split(self.add_input("ref_feature", 2 * v.feature, 8), 2)
        t1 = self.add_blocks(
            "feature_extractor.conv1", self.conv("feature_adaptor_p.conv", f), v.extractor_blocks[0]
        )
        context = self.add_blocks("feature_extractor.conv2", t1, v.extractor_blocks[1])
        y, z = (
            self.add_encoder(context)
            if role == "encoder"
            else (None, self.add_input("z_raw", v.latent, 16 * v.cell))
        )
        temporal = self.conv("temporal_prior_encoder.down", self.apply_gain("q_feature", t1), 2)
        prior = self.cat(
            self.add_hyperprior(z), self.add_block("temporal_prior_encoder.conv", temporal, True)
        )
        prior = self.conv("y_prior_fusion.conv.3", self.add_blocks("y_prior_fusion.conv", prior, 3))
        raw, mean = self.split(prior, 2)
        step, passes, symbols = op("Clip", raw, 0.5), [], {"z_raw": z}
        channel, row, column = np.indices((v.latent, self.rows, self.columns))
        for n in range(2):
            mask = ((row + column + (channel >= v.latent // 2) + n) % 2 == 0)[None].astype(float)
            if n:
                mean = self.conv(
                    "y_spatial_prior.conv.2",
                    self.add_blocks("y_spatial_prior.conv", self.cat(passes[0], prior), 2),
                )
            if y:
                s = op(
                    "Round", op("Add", *self.split(op("Mul", op("Sub", op("Div", y, step), mean), mask), 2))
                )
            else:
                s = self.add_input(f"y_raw_{n}", v.latent // 2, 16)
            symbols[f"y_raw_{n}"] = s
            passes.append(op("Mul", op("Add", self.cat(s, s), mean), mask))
        up = self.upsample("decoder.up.conv.0", op("Mul", op("Add", *passes), step), 2)
        s, a, b = self.split(
            self.conv("decoder.conv2", self.add_blocks("decoder.conv1", self.cat(up, context), 3)), 3
        )
        keep = op("Sigmoid", a)
        memory = op("Add", op("Mul", keep, memory), op("Mul", op("Sub", 1.0, keep), s))
        f = self.apply_gain("q_decoder", op("Mul", op("Sigmoid", b), memory))
        self.outputs = {"feature": self.cat(f, memory), **(symbols if y else {})}
        if not y:
            hidden = self.apply_gain("q_recon", self.add_blocks("recon_generation_net.conv", f, 4))
            picture = self.upsample(
                "recon_generation_net.head", hidden, 8, lambda x: x if self.generic else op("Add", x, 0.5)
            )
            self.outputs["x_hat"] = op("Clip", picture, 0.0, 1.0)


def count_macs(model):
    """Count the multiply-accumulates in the convolutions of a graph with static shapes."""
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    shapes = {
        t.name: [dim.dim_value for dim in t.type.tensor_type.shape.dim]
        for t in (*graph.value_info, *graph.output)
    }
    shapes |= {tensor.name: tensor.dims for tensor in graph.initializer}
    return sum(
        int(np.prod([*shapes[n.output[0]], *shapes[n.input[1]][1:]]))
        for n in graph.node
        if n.op_type == "Conv"
    )


def pack_rkvc_tables(tables, channels=None):
    arrays = [np.asarray(tables[name], "<i4") for name in ("pmf_lengths", "pmf_offsets", "pmf_table")]
    tail = (
        struct.pack("<III", 2, len(arrays[0]) // channels, channels)
        if channels
        else struct.pack("<IddII", 1, 0.11, 16, 128, 1)
    )
    return b"PMF1" + struct.pack("<3I", *map(len, arrays)) + b"".join(map(bytes, arrays)) + tail


def write_export(directory, name, size, bundled=False):
    """Write an export directory for one size, or a bundle beside it, with the synthetic model's tables."""
    directory.mkdir(parents=True)
    gaussian, z = (
        {key: array.tolist() for key, array in part.items()}
        for part in split_tables(create_mlvc_model(name).table_arrays)
    )
    (directory / "gaussian_pmf.json").write_text(
        json.dumps({**gaussian, "scale_levels": 128, "index_space": True})
    )
    (directory / "bit_estimator_pmf.json").write_text(
        json.dumps({**z, "qp_num": 72, "channels": VARIANTS_BY_NAME[name].latent})
    )
    names = {
        role: f"MLVC{role.title()}{f'_{size[0]}x{size[1]}' * bundled}.onnx" for role in ("encoder", "decoder")
    }
    for role, file in names.items():
        model = ExportedGraph(name, role, size, generic=True).model
        if bundled:
            with (directory / "weights.bin").open("ab") as weights:
                for tensor in (tensor for tensor in model.graph.initializer if len(tensor.raw_data) > 1024):
                    onnx.external_data_helper.set_external_data(
                        tensor, "weights.bin", weights.tell(), weights.write(tensor.raw_data)
                    )
                    tensor.ClearField("raw_data")
        (directory / file).write_bytes(model.SerializeToString())
    if not bundled:
        return directory
    registry = {
        role: {
            "model_path": file,
            "weights_path": "weights.bin",
            "sha256": hashlib.sha256(
                (directory / file).read_bytes() + (directory / "weights.bin").read_bytes()
            ).hexdigest(),
        }
        for role, file in names.items()
    }
    (directory / "bundle_manifest.json").write_text(json.dumps({"model_registry": registry}))
    with tarfile.open(directory.with_suffix(".tar"), "w") as bundle:
        for path in directory.iterdir():
            bundle.add(path, path.name)
    return directory.with_suffix(".tar")
