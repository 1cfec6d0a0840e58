"""A stand-in for fairseq's layers: its attribute names and its time-first layout."""

import torch
from torch import nn
from torch.nn import functional

from tests import tiny

WIDTH = 32


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads = 2
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (
            nn.Linear(WIDTH, WIDTH) for _ in range(4)
        )

    def forward(self, query, key):
        q, k, v = (
            x.unflatten(-1, (self.num_heads, -1)).permute(1, 2, 0, 3)
            for x in (self.q_proj(query), self.k_proj(key), self.v_proj(key))
        )
        mixed = functional.scaled_dot_product_attention(q, k, v)
        return self.out_proj(mixed.permute(2, 0, 1, 3).flatten(2)), None


class Layer(nn.Module):
    def __init__(self, normalize_before, activation, cross):
        super().__init__()
        self.normalize_before, self.activation_fn = normalize_before, activation
        self.self_attn, self.self_attn_layer_norm = Attention(), nn.LayerNorm(WIDTH)
        self.encoder_attn = Attention() if cross else None
        self.encoder_attn_layer_norm = nn.LayerNorm(WIDTH) if cross else None
        self.fc1, self.fc2 = nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH)
        self.final_layer_norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(0.5)

    def block(self, x, norm, function):
        if self.normalize_before:
            return x + self.dropout(function(norm(x)))
        return norm(x + self.dropout(function(x)))

    def forward(self, x, memory=None):
        x = self.block(x, self.self_attn_layer_norm, lambda h: self.self_attn(h, h)[0])
        if self.encoder_attn is not None:
            x = self.block(
                x, self.encoder_attn_layer_norm, lambda h: self.encoder_attn(h, memory)[0]
            )
        return self.block(
            x, self.final_layer_norm, lambda h: self.fc2(self.activation_fn(self.fc1(h)))
        )


class Stack(nn.Module):
    def __init__(self, depth, normalize_before=True, activation=functional.relu, cross=False):
        super().__init__()
        self.embed_tokens = nn.Embedding(256, WIDTH)
        self.layers = nn.ModuleList(
            Layer(normalize_before, activation, cross) for _ in range(depth)
        )

    def forward(self, tokens, memory=None):
        x = self.embed_tokens(tokens).transpose(0, 1)
        for layer in self.layers:
            x = layer(x, memory)
        return x


class LanguageModel(nn.Module):
    """Its layers are named `model.layers`."""

    def __init__(self, depth, **options):
        super().__init__()
        self.model = Stack(depth, **options)

    def forward(self, tokens):
        return self.model(tokens)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Stack(2), Stack(2, cross=True)

    def forward(self, src_tokens, prev_output_tokens):
        return self.decoder(prev_output_tokens, self.encoder(src_tokens))


def build(kind, *args, **options):
    torch.manual_seed(0)
    return tiny.plant_outliers(kind(*args, **options).eval())
