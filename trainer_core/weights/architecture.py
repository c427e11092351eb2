"""The sizes of a FLUX.2 transformer, and the tensors that follow from them, under BFL's names."""

from dataclasses import dataclass

HEAD = 128
CHANNELS = 128
PIXELS_PER_TOKEN = 16
TEXT_ROWS = 512
TIME_FEATURES = 256


@dataclass(frozen=True)
class Architecture:
    width: int
    doubles: int
    singles: int
    context: int
    guidance: bool

    def block_matrices(self) -> dict[str, tuple[int, int]]:
        """The layers that are quantized and adapted, as (outputs, inputs)."""
        w = self.width
        shapes: dict[str, tuple[int, int]] = {}
        for i in range(self.doubles):
            for stream in (f"double_blocks.{i}.img", f"double_blocks.{i}.txt"):
                shapes |= {
                    f"{stream}_attn.qkv": (3 * w, w),
                    f"{stream}_attn.proj": (w, w),
                    f"{stream}_mlp.0": (6 * w, w),
                    f"{stream}_mlp.2": (w, 3 * w),
                }
        for i in range(self.singles):
            shapes |= {f"single_blocks.{i}.linear1": (9 * w, w), f"single_blocks.{i}.linear2": (w, 4 * w)}
        return shapes

    def blocks(self) -> list[str]:
        """In the order that they run."""
        return [f"double_blocks.{i}" for i in range(self.doubles)] + [f"single_blocks.{i}" for i in range(self.singles)]

    def layers(self) -> dict[str, tuple[int, ...]]:
        """Every layer and the shape of its one tensor."""
        w = self.width
        shapes: dict[str, tuple[int, ...]] = {
            "img_in": (w, CHANNELS),
            "txt_in": (w, self.context),
            "double_stream_modulation_img.lin": (6 * w, w),
            "double_stream_modulation_txt.lin": (6 * w, w),
            "single_stream_modulation.lin": (3 * w, w),
            "final_layer.adaLN_modulation.1": (2 * w, w),
            "final_layer.linear": (CHANNELS, w),
        }
        for embedder in ("time_in", "guidance_in") if self.guidance else ("time_in",):
            shapes |= {f"{embedder}.in_layer": (w, TIME_FEATURES), f"{embedder}.out_layer": (w, w)}
        attentions = [f"double_blocks.{i}.{side}_attn" for i in range(self.doubles) for side in ("img", "txt")]
        for attention in attentions + [f"single_blocks.{i}" for i in range(self.singles)]:
            shapes |= {f"{attention}.norm.query_norm": (HEAD,), f"{attention}.norm.key_norm": (HEAD,)}
        return {**shapes, **self.block_matrices()}


def folded_rows(words: int, stand_ins: int) -> int:
    """The rows that a caption of so many tokens takes. No stand-ins means no folding."""
    rows = words + stand_ins
    return max(words, min(TEXT_ROWS, rows + -rows % 16) if stand_ins else TEXT_ROWS)


def block_of(layer: str) -> str:
    return ".".join(layer.split(".")[:2])


def is_modulation(layer: str) -> bool:
    """These layers see only the noise level and the guidance, so they never need to be on the GPU."""
    return "modulation" in layer or layer.startswith(("time_in.", "guidance_in."))


def tensor_key(layer: str) -> str:
    """The key of a layer's tensor in BFL's files."""
    return layer + (".scale" if layer.endswith("_norm") else ".weight")


@dataclass(frozen=True)
class Family:
    name: str
    architecture: Architecture
    text_encoder: str


FAMILIES = {
    "dev": Family("FLUX.2 dev", Architecture(6144, 8, 48, 15360, guidance=True), "Mistral Small 24B"),
    "klein-9b": Family("FLUX.2 klein 9B", Architecture(4096, 8, 24, 12288, guidance=False), "Qwen3 8B"),
    "klein-4b": Family("FLUX.2 klein 4B", Architecture(3072, 5, 20, 7680, guidance=False), "Qwen3 4B"),
    "toy": Family("the toy FLUX.2", Architecture(256, 1, 3, 128, guidance=True), "the toy encoder"),
}


def family_of(context: int) -> Family | None:
    """The width of the text embeddings tells the families apart, pruned and shrunk models included."""
    return next((family for family in FAMILIES.values() if family.architecture.context == context), None)
