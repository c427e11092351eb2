"""A random FLUX.2 VAE that ComfyUI's own loader accepts."""

import math

import torch


def dense(g, *shape):
    return torch.randn(*shape, generator=g) / math.prod(shape[1:]) ** 0.5


def vae_state(decoder_base=32, seed=2):
    """The host fixes the encoder's base width at 128 and reads the decoder's from the file."""
    g, sd, mult = torch.Generator().manual_seed(seed), {}, (1, 2, 4, 4)

    def conv(p, cout, cin, k):
        sd[p + ".weight"], sd[p + ".bias"] = dense(g, cout, cin, k, k), torch.zeros(cout)

    def norm(p, c):
        sd[p + ".weight"], sd[p + ".bias"] = torch.ones(c), torch.zeros(c)

    def res(p, cin, cout):
        norm(p + ".norm1", cin)
        conv(p + ".conv1", cout, cin, 3)
        norm(p + ".norm2", cout)
        conv(p + ".conv2", cout, cout, 3)
        if cin != cout:
            conv(p + ".nin_shortcut", cout, cin, 1)

    def middle(p, c):
        res(p + ".block_1", c, c)
        res(p + ".block_2", c, c)
        norm(p + ".attn_1.norm", c)
        for n in ("q", "k", "v", "proj_out"):
            conv(f"{p}.attn_1.{n}", c, c, 1)

    c = 128
    conv("encoder.conv_in", c, 3, 3)
    for level, m in enumerate(mult):
        for b in range(2):
            res(f"encoder.down.{level}.block.{b}", c, 128 * m)
            c = 128 * m
        if level < 3:
            conv(f"encoder.down.{level}.downsample.conv", c, c, 3)
    middle("encoder.mid", c)
    norm("encoder.norm_out", c)
    conv("encoder.conv_out", 64, c, 3)
    conv("encoder.quant_conv", 64, 64, 1)

    c = decoder_base * 4
    conv("decoder.post_quant_conv", 32, 32, 1)
    conv("decoder.conv_in", c, 32, 3)
    middle("decoder.mid", c)
    for level in (3, 2, 1, 0):
        for b in range(3):
            res(f"decoder.up.{level}.block.{b}", c, decoder_base * mult[level])
            c = decoder_base * mult[level]
        if level:
            conv(f"decoder.up.{level}.upsample.conv", c, c, 3)
    norm("decoder.norm_out", c)
    conv("decoder.conv_out", 3, c, 3)
    sd["bn.running_mean"] = 0.1 * torch.randn(128, generator=g)
    sd["bn.running_var"] = 0.25 + 0.25 * torch.rand(128, generator=g)
    sd = {k: v.bfloat16() for k, v in sd.items()}
    sd["bn.num_batches_tracked"] = torch.tensor(1)
    return sd
