"""A small DeepSpeech on clips of different lengths: train on 2 devices, resume on 3, and release.

The clips are synthetic spectrograms, in which each letter is a noisy tone of uneven length.

python examples/train_speech.py
"""

import argparse
import random
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

import torchrelay as tr

LETTERS, BANDS = 8, 16  # Letter 0 is CTC's blank.


def clips(count, seed):
    draw, tones = random.Random(seed), 2 * torch.eye(LETTERS).repeat_interleave(BANDS // LETTERS, 1)
    for _ in range(count):
        text = [draw.randrange(1, LETTERS) for _ in range(draw.randint(2, 8))]
        frames = [frame for letter in text for frame in [letter] * draw.randint(3, 6) + [0, 0]]
        yield tones[frames], torch.tensor(text)


class Noisy(torch.utils.data.Dataset):
    def __init__(self, samples):
        self.samples = list(samples)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        audio, text = self.samples[index]
        return audio + 0.5 * torch.randn_like(audio), text


class LengthBuckets:
    """Batches of clips of like length, in a random order. `tr.DataLoader` seeds it for each epoch."""

    def __init__(self, dataset, batch_size):
        by_length = sorted(range(len(dataset)), key=lambda index: len(dataset.samples[index][0]))
        self.batches = [by_length[start : start + batch_size] for start in range(0, len(dataset), batch_size)]

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(random.sample(self.batches, len(self.batches)))


def collate(samples):
    """Pads the whole batch. The transcripts get a row each too, so that they are split like the clips."""
    audio, texts = zip(*samples, strict=True)
    lengths = [torch.tensor([len(item) for item in column]) for column in (audio, texts)]
    return pad_sequence(audio, batch_first=True), lengths[0], pad_sequence(texts, batch_first=True), lengths[1]


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(BANDS, 32, 5, stride=2, padding=2), nn.BatchNorm1d(32), nn.ReLU())
        self.rnn = nn.GRU(32, 32, batch_first=True, bidirectional=True)
        self.norm, self.head = nn.BatchNorm1d(64), nn.Sequential(nn.Dropout(0.1), nn.Linear(64, LETTERS))

    def forward(self, audio, lengths):
        frames, lengths = self.front(audio.mT).mT, (lengths + 1) // 2
        packed = self.rnn(pack_padded_sequence(frames, lengths, batch_first=True, enforce_sorted=False))[0]
        # Without total_length each shard would pad to its own longest clip, and batch norm would count other padding.
        frames = pad_packed_sequence(packed, batch_first=True, total_length=frames.shape[1])[0]
        return self.head(self.norm(frames.mT).mT).log_softmax(2), lengths


def train(folder, devices, steps):
    torch.manual_seed(0)
    data = Noisy(clips(384, seed=0))
    loader = tr.DataLoader(data, batch_sampler=LengthBuckets(data, 24), collate_fn=collate, seed=0)
    model = tr.parallelize(Listener(), devices, micro_batch_size=8, recompute=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    run, items = (
        tr.Checkpoints(folder),
        {"model": model, "optimizer": optimizer, "loader": loader, "rng": tr.RandomState()},
    )
    run.resume(**items)
    for step, (audio, lengths, texts, text_lengths) in loader.steps(steps):
        scores, lengths = model(audio, lengths)
        loss = nn.functional.ctc_loss(scores.transpose(0, 1), texts, lengths, text_lengths)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step} on {devices} devices: loss {loss.item():.4f}")
    run.save(steps, **items)


@torch.no_grad()
def share_transcribed(model):
    held_out = Noisy(clips(100, seed=1))
    audio, lengths, _, _ = collate([held_out[index] for index in range(len(held_out))])
    heard = [row[:length].argmax(1).unique_consecutive() for row, length in zip(*model(audio, lengths), strict=True)]
    return sum(torch.equal(row[row > 0], text) for row, (_, text) in zip(heard, held_out.samples, strict=True)) / 100


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=60)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as scratch:
        run, released = Path(scratch, "run"), Path(scratch, "listener.safetensors")
        train(run, devices=2, steps=steps // 2)
        train(run, devices=3, steps=steps)
        print(tr.release(run, released))
        listener = Listener().eval()
        listener.load_state_dict(load_file(released))
    print(f"Held-out clips transcribed exactly: {share_transcribed(listener):.0%}")
