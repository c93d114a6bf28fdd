"""Affine 4-bit codes for at most 16 of each run of 32 columns. The others have the code `DROPPED`, and are exactly 0.

In a stream, a run is 12 bytes: a 32-bit mask of the kept columns, and then their codes in order.

A cell is half a run of two rows, in three words: eight slots for each row, and the mask. The mask's bit `4 n + t` is
for nibble `n` of an affine cell's word `t`. A cell puts a row's kept codes in its own slots, in the order of `SCAN`.
Those past the eighth go in the other half's slots, from the last one back. Slots 0 to 3 are the bytes' low nibbles.
"""

import functools

import torch
from torch import Tensor

from qcompile.formats.bits import ceil_div, look_up, pack_bits, pad_to, round_up, unpack_bits
from qcompile.formats.families.affine import Affine

RUN, KEPT, DROPPED = 32, 16, 16
SCAN = [0, 2, 8, 10, 1, 3, 9, 11, 4, 6, 12, 14, 5, 7, 13, 15]  # columns of a cell


def _places(kept: Tensor) -> Tensor:
    """How many columns before each one are kept."""
    return kept.cumsum(-1) - kept.long()


def _gathered(codes: Tensor, places: Tensor) -> Tensor:
    slots = codes.new_zeros((*codes.shape[:-1], KEPT + 1))
    return slots.scatter_(-1, places.where(codes != DROPPED, KEPT), codes)[..., :KEPT]


def _spread(slots: Tensor, places: Tensor, kept: Tensor) -> Tensor:
    return slots.gather(-1, places.clamp(0, KEPT - 1)).where(kept, DROPPED)


@functools.cache
def _fours(device: torch.device) -> Tensor:
    """The codes of four columns, by their nibble of the mask and the next four slots."""
    slots = unpack_bits(torch.arange(2**16, device=device).short()[:, None].view(torch.uint8), 4)
    masks = unpack_bits(torch.arange(16, device=device).byte()[:, None], 1)[:, :4].bool()
    return torch.cat([slots[:, _places(kept)].where(kept, DROPPED) for kept in masks])


def _places_from_both_ends(kept: Tensor) -> Tensor:
    first, second = _places(kept.unflatten(-1, (2, -1))).unbind(-2)
    return torch.cat([first, KEPT - 1 - second], -1)


def _second_half_flipped(slots: Tensor) -> Tensor:
    return torch.stack([slots[..., 0, :], slots[..., 1, :].flip(-1)], -2)


class Sparse(Affine):
    name = "sparse"
    padding = DROPPED

    @property
    def stored_bits(self) -> int:
        return 3

    @property
    def stream_bytes(self) -> int:
        return ceil_div(self.format.K, RUN) * 12

    def levels(self, codes: Tensor, zero_point: Tensor) -> Tensor:
        return codes.float().sub_(zero_point).mul_((codes >> 4 ^ 1).float())  # A mask would take longer.

    def _runs(self, codes: Tensor) -> Tensor:
        runs = pad_to(codes, len(codes), round_up(codes.shape[1], RUN), DROPPED).unflatten(1, (-1, RUN))
        if (runs != DROPPED).sum(-1, dtype=torch.uint8).amax() > KEPT:
            raise ValueError(f"a sparse weight keeps at most {KEPT} of each {RUN} columns")
        return runs

    def to_stream(self, codes: Tensor) -> Tensor:
        runs = self._runs(codes)
        kept = runs != DROPPED
        return torch.cat([pack_bits(kept.byte(), 1), pack_bits(_gathered(runs, _places(kept)), 4)], -1).flatten(1)

    def from_stream(self, stream: Tensor) -> Tensor:
        runs, shifts = stream.unflatten(1, (-1, 12)), torch.arange(0, RUN, 4, device=stream.device)
        mask, slots = (each.clone(memory_format=torch.contiguous_format) for each in runs.split([4, 8], -1))
        mask = mask.view(torch.int32).long()
        counts = mask - (mask >> 1 & 0x77777777) - (mask >> 2 & 0x33333333) - (mask >> 3 & 0x11111111)
        starts = (counts * 0x44444440 >> shifts).bitwise_and_(60)  # A nibble's slots follow those of all before it.
        keys = (slots.view(torch.int64) >> starts).bitwise_and_(0xFFFF)
        keys |= (mask << 16 >> shifts).bitwise_and_(0xF0000)
        return look_up(_fours(stream.device), keys.flatten(1))[:, : self.format.K]

    def to_cells(self, codes: Tensor) -> Tensor:
        pairs, cells = len(codes) // 2, self._runs(codes).unflatten(-1, (2, -1))
        scanned = cells[..., SCAN].flatten(-2)
        slots = _gathered(scanned, _places_from_both_ends(scanned != DROPPED))
        slots = _second_half_flipped(slots.unflatten(-1, (2, 8))).view(pairs, 2, -1, 2, 4).permute(0, 2, 1, 4, 3)
        # (pair, row, cell, eight, word, half) -> (pair, cell, half, eight, row, word)
        mask = (cells != DROPPED).byte().view(pairs, 2, -1, 2, 4, 2).permute(0, 2, 5, 3, 1, 4)
        return torch.cat([pack_bits(slots.flatten(2), 4), pack_bits(mask.flatten(2), 1)], -1).view(torch.int32)

    def from_cells(self, cells: Tensor) -> Tensor:
        rows, (slots, mask) = 2 * len(cells), cells.contiguous().view(torch.uint8).split([8, 4], -1)
        kept = unpack_bits(mask, 1).bool().unflatten(-1, (2, 2, 2, 4)).permute(0, 4, 1, 3, 5, 2)
        kept = kept.reshape(rows, -1, 2, KEPT)[..., SCAN].flatten(-2)
        slots = unpack_bits(slots, 4).unflatten(-1, (2, 4, 2)).permute(0, 2, 1, 4, 3).reshape(rows, -1, 2, 8)
        scanned = _spread(_second_half_flipped(slots).flatten(-2), _places_from_both_ends(kept), kept)
        return scanned.view(rows, -1, KEPT)[..., list(map(SCAN.index, range(KEPT)))].flatten(1)
