"""Train a MeshGraphNet to predict the next velocity field on simulation meshes of varying size."""

import flags

# isort: split
import torch
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import MessagePassing

HIDDEN = 128


def make_mesh(seed):
    g = torch.Generator().manual_seed(seed)
    nx, ny = int(torch.randint(40, 100, (1,), generator=g)), int(torch.randint(20, 40, (1,), generator=g))
    ids = torch.arange(nx * ny).view(nx, ny)
    src = torch.cat([ids[:-1].flatten(), ids[:, :-1].flatten(), ids[:-1, :-1].flatten()])
    dst = torch.cat([ids[1:].flatten(), ids[:, 1:].flatten(), ids[1:, 1:].flatten()])
    edge_index = torch.stack([torch.cat([src, dst]), torch.cat([dst, src])])
    pos = torch.cartesian_prod(torch.linspace(0, 1.6, nx), torch.linspace(0, 0.4, ny))
    offset = pos[edge_index[0]] - pos[edge_index[1]]
    velocity = torch.randn(nx * ny, 2, generator=g)
    node_type = nn.functional.one_hot(torch.randint(4, (nx * ny,), generator=g), 4).float()
    return Data(
        x=torch.cat([velocity, node_type], 1),
        edge_index=edge_index,
        edge_attr=torch.cat([offset, offset.norm(dim=1, keepdim=True)], 1),
        y=0.1 * velocity.flip(1),
    )


def mlp(n_in):
    return nn.Sequential(
        nn.Linear(n_in, HIDDEN),
        nn.ReLU(),
        nn.Linear(HIDDEN, HIDDEN),
        nn.ReLU(),
        nn.Linear(HIDDEN, HIDDEN),
        nn.LayerNorm(HIDDEN),
    )


class ProcessorLayer(MessagePassing):
    def __init__(self):
        super().__init__(aggr="add")
        self.edge_mlp = mlp(3 * HIDDEN)
        self.node_mlp = mlp(2 * HIDDEN)

    def forward(self, x, edge_index, edge_attr):
        row, col = edge_index
        edge_attr = edge_attr + self.edge_mlp(torch.cat([x[row], x[col], edge_attr], 1))
        received = self.propagate(edge_index, edge_attr=edge_attr, size=(len(x), len(x)))
        return x + self.node_mlp(torch.cat([x, received], 1)), edge_attr

    def message(self, edge_attr):
        return edge_attr


class MeshGraphNet(nn.Module):
    def __init__(self, num_layers=15):
        super().__init__()
        self.node_encoder, self.edge_encoder = mlp(6), mlp(3)
        self.processor = nn.ModuleList(ProcessorLayer() for _ in range(num_layers))
        self.decoder = nn.Sequential(nn.Linear(HIDDEN, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 2))

    def forward(self, x, edge_index, edge_attr):
        x, edge_attr = self.node_encoder(x), self.edge_encoder(edge_attr)
        for layer in self.processor:
            x, edge_attr = layer(x, edge_index, edge_attr)
        return self.decoder(x)


def main():
    args = flags.parse(batch=4, steps=8)
    loader = DataLoader([make_mesh(i) for i in range(flags.samples())], batch_size=args.batch)
    model = flags.prepared(MeshGraphNet().cuda())
    optimizer = flags.optimizer(torch.optim.Adam, model.parameters(), lr=1e-4)

    for it, graph in enumerate(loader, 1):
        graph = graph.to("cuda")
        noisy = graph.x.clone()
        noisy[:, :2] += 0.02 * torch.randn_like(graph.y)  # training noise keeps rollouts stable
        loss = (model(noisy, graph.edge_index, graph.edge_attr) - graph.y).pow(2).sum(1).mean()
        (loss / args.accum).backward()
        if it % args.accum == 0:
            optimizer.step()
            optimizer.zero_grad()
            print(f"step {it // args.accum}: {graph.num_nodes} nodes, {graph.num_edges} edges, loss {loss.item():.4f}")
    flags.finish()


if __name__ == "__main__":
    main()
