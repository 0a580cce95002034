"""CLIP's image encoder as ONNX nodes, without the computations that the score does not need."""

import numpy as np

from a4d.image.resize import SIZE
from a4d.model.graph import GraphBuilder, make_int64_array
from a4d_export.graph.consistency import count_reduced_patches, reduce_positions
from a4d_export.graph.quantization import Linear, Ranges, build_linear

VisionWeights = dict[str, np.ndarray]  # named as in open_clip's `visual.state_dict()`
PIXEL_MEAN = np.array([0.48145466, 0.4578275, 0.40821073])
PIXEL_STD = np.array([0.26862954, 0.26130258, 0.27577711])
HEAD_WIDTH = 64
QUICK_GELU = 1.702
EPSILON = 1e-5
MASKED_LOGIT = -1e4  # within the range of FP16


class VisionGraph:
    """`activations` names each linear layer's input, from which `ranges` for an INT8 graph are measured."""

    def __init__(self, weights: VisionWeights, ranges: Ranges | None = None) -> None:
        self.part = GraphBuilder("clip")
        self.activations: dict[str, str] = {}
        self._weights, self._ranges = weights, ranges
        self._width, self.patch_size = len(weights["class_embedding"]), weights["conv1.weight"].shape[-1]

    def add_encoder(self, pixels: str, reduced_pixels: str | None = None) -> str:
        """Add the nodes from float N×224×224×3 pixel values to the unnormalized embeddings, and return their name.

        With `reduced_pixels`, each image has two consecutive rows. Both versions then share one sequence of tokens, and
        a mask keeps their attention apart, so that the runtimes hold and read the weights once.
        """
        tokens, mask = self._add_tokens(pixels, reduced_pixels)
        x = self._add_layer_norm(tokens, self._weights["ln_pre.weight"], self._weights["ln_pre.bias"])
        class_count = 2 if reduced_pixels else 1
        depth = sum(key.endswith("ln_1.weight") for key in self._weights)
        for index in range(depth):
            block = f"transformer.resblocks.{index}."
            x = self._add_mlp(self._add_attention(x, block, mask, class_count if index == depth - 1 else None), block)
        x = self._add_layer_norm(x, self._weights["ln_post.weight"], self._weights["ln_post.bias"])
        return self.part.add_node("Flatten", self.part.add_node("MatMul", x, self._weights["proj"]), axis=2)

    def _add_tokens(self, pixels: str, reduced_pixels: str | None) -> tuple[str, np.ndarray | None]:
        """Return the class tokens followed by the patches' tokens, and the attention mask if there are two images."""
        add_node, ints = self.part.add_node, make_int64_array
        class_position, positions = np.split(self._weights["positional_embedding"], [1])
        class_tokens, mask = class_position + self._weights["class_embedding"], None
        patches = self._add_patches(pixels, SIZE // self.patch_size)
        if reduced_pixels:
            reduced = self._add_patches(reduced_pixels, count_reduced_patches(self.patch_size))
            reduced_positions = reduce_positions(positions, self.patch_size)
            # Not a Concat: in a CUDA graph, ONNX Runtime can concatenate only inputs of equal length.
            patches = add_node(
                "Add",
                add_node("Pad", patches, ints(0, 0, 0, 0, len(reduced_positions), 0)),
                add_node("Pad", reduced, ints(0, len(positions), 0, 0, 0, 0)),
            )
            image_indices = np.repeat([0, 1, 0, 1], [1, 1, len(positions), len(reduced_positions)])
            mask = np.where(image_indices[:, None] == image_indices, 0, MASKED_LOGIT)[None, None]
            class_tokens, positions = class_tokens.repeat(2, 0), np.vstack([positions, reduced_positions])
        tokens = add_node("Pad", self._add_patch_embedding(patches), ints(0, len(class_tokens), 0, 0, 0, 0))
        return add_node("Add", tokens, np.vstack([class_tokens, positions])), mask

    def _add_patches(self, pixels: str, grid: int) -> str:
        """Return a row for each of the grid×grid patches."""
        add_node, side = self.part.add_node, self.patch_size
        rows = add_node(
            "Transpose",
            add_node("Reshape", pixels, make_int64_array(0, grid, side, grid, side * 3)),
            perm=[0, 1, 3, 2, 4],
        )
        return add_node("Reshape", rows, make_int64_array(0, grid * grid, side * side * 3))

    def _add_patch_embedding(self, patches: str) -> str:
        add_node, kernel = self.part.add_node, self._weights["conv1.weight"]
        # Pixel normalization is linear, so it folds into the weights.
        kernel = kernel.transpose(2, 3, 1, 0) / PIXEL_STD[:, None]
        bias = -(kernel * PIXEL_MEAN[:, None]).sum((0, 1, 2))
        weight = kernel.reshape(-1, self._width) / 255
        if self._ranges is None:
            layer = build_linear(weight, bias, None)
        else:  # a pixel minus 128 is already an INT8
            patches = add_node("Sub", patches, 128.0)
            layer = Linear(weight, bias + 128 * weight.sum(0), np.ones(1), np.zeros(1), input_scale=1.0)
        return layer.add_nodes(self.part, patches)

    def _add_attention(self, x: str, block: str, mask: np.ndarray | None, query_count: int | None) -> str:
        """With `query_count`, only that many leading tokens are computed."""
        add_node, width, heads = self.part.add_node, self._width, self._width // HEAD_WIDTH
        out = self._build_layer(block + "out", *self._get_layer_weights(block + "attn.out_proj."))
        weight, bias = self._fold_layer_norm(block + "ln_1.", *self._get_layer_weights(block + "attn.in_proj_"))
        # The softmax temperature folds into the queries. The values absorb the gain and shift of the next layer's
        # input, which passes through attention because each row of a softmax sums to one.
        gain = np.concatenate([np.full(width, HEAD_WIDTH**-0.5), np.ones(width), out.gain])
        weight, bias = weight * gain, bias * gain + np.concatenate([np.zeros(2 * width), out.shift])
        qkv = self._build_layer(block + "qkv", weight, bias)
        projected = qkv.add_nodes(
            self.part, self._record_activation(block + "qkv", self._add_layer_norm(x, qkv.gain, qkv.shift))
        )

        stacked = add_node(
            "Transpose",
            add_node("Reshape", projected, make_int64_array(0, 0, 3, heads, HEAD_WIDTH)),
            perm=[2, 0, 3, 1, 4],
        )
        queries, keys, values = (
            add_node("Squeeze", piece, make_int64_array(0)) for piece in self.part.add_split(stacked, 3)
        )
        if query_count:
            x, queries = (
                add_node("Slice", values, *map(make_int64_array, (0, query_count, axis)))
                for values, axis in ((x, 1), (queries, 2))
            )
        logits = add_node("MatMul", queries, add_node("Transpose", keys, perm=[0, 1, 3, 2]))
        if mask is not None:
            logits = add_node("Add", logits, mask[:, :, :query_count])
        mixed = add_node("MatMul", add_node("Softmax", logits, axis=-1), values)
        mixed = add_node("Reshape", add_node("Transpose", mixed, perm=[0, 2, 1, 3]), make_int64_array(0, 0, width))
        return add_node("Add", x, out.add_nodes(self.part, self._record_activation(block + "out", mixed)))

    def _add_mlp(self, x: str, block: str) -> str:
        add_node = self.part.add_node
        # With QuickGELU's constant in the weights on either side, it is a plain swish, which runtimes fuse.
        weight, bias = self._fold_layer_norm(block + "ln_2.", *self._get_layer_weights(block + "mlp.c_fc."))
        up = self._build_layer(block + "up", weight * QUICK_GELU, bias * QUICK_GELU)
        weight, bias = self._get_layer_weights(block + "mlp.c_proj.")
        down = self._build_layer(block + "down", weight / QUICK_GELU, bias)
        hidden = up.add_nodes(
            self.part, self._record_activation(block + "up", self._add_layer_norm(x, up.gain, up.shift))
        )
        hidden = add_node("Mul", hidden, add_node("Sigmoid", hidden))
        if self._ranges is not None:
            hidden = add_node("Add", add_node("Mul", hidden, down.gain), down.shift)
        return add_node("Add", x, down.add_nodes(self.part, self._record_activation(block + "down", hidden)))

    def _get_layer_weights(self, prefix: str) -> tuple[np.ndarray, np.ndarray]:
        return self._weights[prefix + "weight"].T, self._weights[prefix + "bias"]

    def _fold_layer_norm(self, norm: str, weight: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a layer's weight and bias with the gain and shift of the LayerNorm before it folded in."""
        return weight * self._weights[norm + "weight"][:, None], bias + self._weights[norm + "bias"] @ weight

    def _build_layer(self, name: str, weight: np.ndarray, bias: np.ndarray) -> Linear:
        return build_linear(weight, bias, None if self._ranges is None else self._ranges[name])

    def _add_layer_norm(self, x: str, gain: np.ndarray, shift: np.ndarray) -> str:
        return self.part.add_node("LayerNormalization", x, gain, shift, axis=-1, epsilon=EPSILON)

    def _record_activation(self, name: str, x: str) -> str:
        self.activations[name] = x
        return x
