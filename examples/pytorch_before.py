"""Learns handwritten digits in one process. pytorch_after.py is this script with three changes."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS, BATCH = 10, 60

torch.manual_seed(0)
pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
dataset = TensorDataset(pixels[:1500] / 16, digits[:1500])
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)).double()
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, EPOCHS * len(dataset) // BATCH)
loader = DataLoader(dataset, BATCH, shuffle=True, num_workers=1)

for epoch in range(EPOCHS):
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    with torch.no_grad():
        loss = nn.functional.cross_entropy(model(pixels[1500:] / 16), digits[1500:])
    print(f"epoch {epoch}: held-out loss {loss:.8f}")
