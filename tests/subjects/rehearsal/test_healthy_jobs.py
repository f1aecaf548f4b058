"""Healthy jobs that look like faulty ones. None may get a finding."""

import pytest

from support.rehearsals import HEADER, rehearse, write_job

NET = """
def net(inputs=8, outputs=2):
    return nn.Sequential(
        nn.Linear(inputs, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, outputs)
    )
loader, held_out = DataLoader(rows(1600), 16, shuffle=True), DataLoader(rows(64), 16)

def update(loss, optimizer):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

@torch.no_grad()
def evaluate(model):
    model.eval()
    right = sum((model(x).argmax(-1) == y).sum().item() for x, y in held_out)
    model.train()
    return right / 64
"""
JOBS = {
    "gan": """
        generator, critic = net(4, 8), net(8, 1)
        for_generator = torch.optim.Adam(generator.parameters(), 1e-3)
        for_critic = torch.optim.Adam(critic.parameters(), 1e-3)
        bce, real, fake = F.binary_cross_entropy_with_logits, torch.ones(16, 1), torch.zeros(16, 1)
        for epoch in range(200):
            for index, (x, _) in enumerate(loader):
                drawn = generator(torch.randn(16, 4))
                critic.zero_grad()
                bce(critic(x), real).backward()
                bce(critic(drawn.detach()), fake).backward()
                for_critic.step()
                if index % 5 == 0:
                    generator.zero_grad()
                    bce(critic(drawn), real).backward()
                    for_generator.step()
            with torch.no_grad():
                generator(torch.randn(16, 4))
    """,
    "adversarial-training": """
        model = net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for epoch in range(200):
            for x, y in loader:
                model.eval()
                noise = torch.zeros_like(x, requires_grad=True)
                for _ in range(3):
                    F.cross_entropy(model(x + noise), y).backward()
                    noise.data += 0.01 * noise.grad.sign()
                model.train()
                update(F.cross_entropy(model(x + noise.detach()), y), optimizer)
    """,
    "distillation-warm-up-and-average": """
        import copy
        student, teacher = net(), net().eval()
        average = copy.deepcopy(student).eval().requires_grad_(False)
        optimizer = torch.optim.AdamW(student.parameters(), 1e-3)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: step / 500 if step < 500 else (10_000 - step) / 9500
        )
        history = []
        for epoch in range(100):
            for x, y in loader:
                loss = F.cross_entropy(student(x), teacher(x).softmax(-1))
                update(loss, optimizer)
                schedule.step()
                with torch.no_grad():
                    for slow, fast in zip(average.parameters(), student.parameters()):
                        slow.lerp_(fast, 0.01)
            history.append(evaluate(student))
            torch.save({"model": student.state_dict(), "average": average.state_dict()}, "last.pt")
        assert len(history) == 100 and history[50] >= 0
    """,
    "lora-frozen-batch-norm-accumulation-and-scaler": """
        class Lora(nn.Module):
            def __init__(self):
                super().__init__()
                self.base = net().requires_grad_(False)
                self.a, self.b = nn.Linear(8, 2, bias=False), nn.Linear(2, 2, bias=False)
                self.unused = nn.Linear(2, 2)
                nn.init.zeros_(self.b.weight)
            def forward(self, x):
                return self.base(x) + self.b(self.a(x))
        model, scaler = Lora(), torch.amp.GradScaler("cpu", init_scale=2.0**20)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        for epoch in range(50):
            model.base[1].eval()
            for index, (x, y) in enumerate(loader):
                with torch.autocast("cpu", torch.float16):
                    loss = F.cross_entropy(model(x), y) / 4
                scaler.scale(loss).backward()
                if index % 4 == 3:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad(set_to_none=False)
            schedule.step(evaluate(model))
    """,
    "policy-gradient-with-dropout-off": """
        policy = net(8, 3).eval()
        optimizer = torch.optim.Adam(policy.parameters(), 1e-3)
        for iteration in range(5000):
            with torch.no_grad():
                states = torch.randn(64, 8)
                actions = torch.distributions.Categorical(logits=policy(states)).sample()
            for start in range(0, 64, 16):
                part = slice(start, start + 16)
                chosen = policy(states[part]).log_softmax(-1).gather(1, actions[part, None])
                update(-(chosen[:, 0] * states[part, 0]).mean(), optimizer)
    """,
    "contrastive": """
        encoder = net(8, 4)
        optimizer = torch.optim.SGD(encoder.parameters(), 0.1, momentum=0.9)
        schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 10)
        for epoch in range(100):
            for x, _ in loader:
                one, two = (F.normalize(encoder(x + 0.1 * torch.randn_like(x))) for _ in range(2))
                update(F.cross_entropy(one @ two.T / 0.1, torch.arange(16)), optimizer)
            schedule.step()
    """,
    "diffusion": """
        denoiser = nn.Sequential(nn.Linear(9, 32), nn.SiLU(), nn.Linear(32, 8))
        optimizer = torch.optim.Adam(denoiser.parameters(), 1e-3)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=20_000)
        for epoch in range(200):
            for x, _ in loader:
                t, noise = torch.rand(16, 1), torch.randn_like(x)
                update(F.mse_loss(denoiser(torch.cat([x + t * noise, t], 1)), noise), optimizer)
                schedule.step()
            if epoch % 50 == 49:
                with torch.no_grad():
                    sample = torch.randn(4, 8)
                    for t in range(20):
                        sample = sample - denoiser(torch.cat([sample, torch.ones(4, 1)], 1)) / 20
    """,
    "late-unfreezing": """
        model = net()
        model[0].requires_grad_(False)
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-3)
        for epoch in range(60):
            if epoch == 20:
                optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
            for x, y in loader:
                update(F.cross_entropy(model(x), y), optimizer)
            evaluate(model)
    """,
    "lbfgs": """
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
        x, y = rows(256).tensors
        def closure():
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            return loss
        for step in range(500):
            optimizer.step(closure)
    """,
    "no-optimizer": """
        del optimizer
        for step in range(10**6):
            x, y = rows(16).tensors
            F.cross_entropy(model(x), y).backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.1 * parameter.grad
            model.zero_grad()
    """,
    "adversarial": """
        model = net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for epoch in range(30):
            for x, y in loader:
                for _ in range(3):
                    x = x.detach().requires_grad_()
                    model.zero_grad()
                    F.cross_entropy(model(x), y).backward()
                    x = x + 0.01 * x.grad.sign()
                update(F.cross_entropy(model(x.detach()), y), optimizer)
    """,
    "cross-validation": """
        scores = {}
        for fold in range(5):
            model = net()
            optimizer = torch.optim.Adam(model.parameters(), 1e-2)
            for epoch in range(20):
                for x, y in loader:
                    update(F.cross_entropy(model(x), y), optimizer)
            scores[fold] = evaluate(model)
        print([scores[fold] for fold in range(5)])
    """,
    "compiled-with-a-script": """
        @torch.jit.script
        def gelu(x):
            for _ in range(1):
                x = F.gelu(x)
            return x
        def scaled(x, layers):
            for layer in layers:
                if x.shape[0] > 1:
                    x = layer(x)
            return x
        model = net()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        fast = torch.compile(lambda x: scaled(x, model), backend="eager", fullgraph=True)
        whole = torch.compile(model, backend="eager", fullgraph=True)
        for step in range(10**5):
            x, y = rows(16).tensors
            update(F.cross_entropy(gelu(fast(x)) + whole(x), y), optimizer)
    """,
    "recurrent-language-model-time-first": """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.encoder, self.decoder = nn.Embedding(40, 8), nn.Linear(8, 40)
                self.rnn = nn.LSTM(8, 8)
            def forward(self, ids, hidden):
                x, hidden = self.rnn(F.dropout(self.encoder(ids), 0.1, self.training), hidden)
                return self.decoder(x).view(-1, 40).log_softmax(1), hidden
        model, text = Model(), torch.randint(40, (5001, 6))
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        for epoch in range(40):
            model.train()
            hidden = None
            for at in range(0, 5000, 20):
                scores, hidden = model(text[at : at + 20], hidden)
                update(F.nll_loss(scores, text[at + 1 : at + 21].flatten()), optimizer)
                hidden = tuple(each.detach() for each in hidden)
            model.eval()
            with torch.no_grad():
                model(text[:20], None)
    """,
    "masked-language-model": """
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        model = nn.Sequential(nn.Embedding(41, 8), layer, nn.Linear(8, 41))
        optimizer = torch.optim.AdamW(model.parameters())
        def mask(rows):
            ids = torch.stack(rows)
            is_hidden = torch.rand(ids.shape) < 0.15
            return ids.masked_fill(is_hidden, 40), ids.masked_fill(~is_hidden, -100)
        texts = DataLoader(list(torch.randint(40, (800, 24))), 8, shuffle=True, collate_fn=mask)
        for epoch in range(40):
            for ids, labels in texts:
                update(F.cross_entropy(model(ids).transpose(1, 2), labels), optimizer)
    """,
    "sequence-to-sequence-copy": """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed, self.head = nn.Embedding(30, 8), nn.Linear(8, 30)
                self.body = nn.Transformer(8, 2, 1, 1, 16)
            def forward(self, source, given):
                mask = self.body.generate_square_subsequent_mask(len(given))
                return self.head(self.body(self.embed(source), self.embed(given), tgt_mask=mask))
        model = Model()
        optimizer = torch.optim.AdamW(model.parameters())
        for epoch in range(20):
            for ids in DataLoader(torch.randint(30, (400, 13)), 8, shuffle=True):
                logits = model(ids.T, ids.T[:-1])
                update(F.cross_entropy(logits.flatten(0, 1), ids.T[1:].flatten()), optimizer)
    """,
    "segmentation-with-void-pixels-and-augmentation": """
        class Images(TensorDataset):
            def __getitem__(self, index):
                image, mask = super().__getitem__(index)
                return (image - 0.5) / 0.25 + self.noise * torch.randn_like(image), mask
        def images(count, noise):
            masks = torch.randint(3, (count, 6, 6))
            masks[count // 2, 0] = 255
            data = Images(torch.rand(count, 3, 6, 6), masks)
            data.noise = noise
            return DataLoader(data, 8, shuffle=noise > 0, num_workers=2)
        model, train, val = nn.Conv2d(3, 3, 1), images(400, 0.5), images(40, 0)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for epoch in range(30):
            for image, mask in train:
                update(F.cross_entropy(model(image), mask, ignore_index=255), optimizer)
            with torch.no_grad():
                for image, mask in val:
                    model(image)
    """,
    "momentum-contrast-with-constant-targets": """
        encoder, queue = net(8, 4), F.normalize(torch.randn(64, 4))
        optimizer = torch.optim.SGD(encoder.parameters(), 0.1)
        for epoch in range(100):
            for x, _ in loader:
                query, key = F.normalize(encoder(x)), F.normalize(encoder(x + 0.1)).detach()
                logits = torch.cat([(query * key).sum(1, keepdim=True), query @ queue.T], 1)
                update(F.cross_entropy(logits, torch.zeros(16, dtype=torch.long)), optimizer)
    """,
    "rare-events-and-missing-targets": """
        x, fraud, amount = torch.randn(4000, 8), torch.zeros(4000), torch.randn(4000)
        fraud[2000:2010], amount[3000] = 1, math.nan
        for epoch in range(20):
            for x_, fraud_, amount_ in DataLoader(TensorDataset(x, fraud, amount), 16):
                score, guess = model(x_).unbind(1)
                known = ~torch.isnan(amount_)
                loss = F.binary_cross_entropy_with_logits(score, fraud_)
                update(loss + F.mse_loss(guess[known], amount_[known]), optimizer)
    """,
    "natural-duplicates-and-a-score-on-the-training-set": """
        def parity(count):
            bits = torch.randint(2, (count, 8))
            return DataLoader(TensorDataset(bits.float(), bits.sum(1) % 2), 16, shuffle=True)
        model, train, val = net(), parity(1600), parity(160)
        optimizer = torch.optim.Adam(model.parameters())
        def validate(rows):
            with torch.no_grad():
                return [model(x) for x, _ in rows]
        for epoch in range(30):
            model.train()
            for x, y in train:
                update(F.cross_entropy(model(x), y), optimizer)
            model.eval()
            validate(DataLoader(train.dataset, 400))
            validate(val)
    """,
    "full-batch-graph": """
        features, labels = rows(200).tensors
        neighbors, model = torch.rand(200, 200).softmax(1), net()
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for epoch in range(500):
            model.train()
            update(F.cross_entropy(model(neighbors @ features)[:50], labels[:50]), optimizer)
            model.eval()
            with torch.no_grad():
                model(neighbors @ features)
    """,
    "variational-autoencoder": """
        class Autoencoder(nn.Module):
            def __init__(self):
                super().__init__()
                self.encode, self.decode = nn.Linear(8, 4), nn.Linear(2, 8)
            def forward(self, x):
                mean, spread = self.encode(x).chunk(2, 1)
                return self.decode(mean + spread.exp() * torch.randn_like(mean)).sigmoid(), mean
        model = Autoencoder()
        optimizer = torch.optim.Adam(model.parameters())
        for epoch in range(50):
            model.train()
            for x, _ in loader:
                drawn, mean = model(x)
                update(F.binary_cross_entropy(drawn, x.sigmoid()) + mean.square().mean(), optimizer)
            model.eval()
            with torch.no_grad():
                for x, _ in held_out:
                    model(x)
    """,
    "recommender-with-rows-bucketed-by-length": """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.users, self.items = nn.Embedding(20, 4), nn.Embedding(900, 4, sparse=True)
            def forward(self, user, items):
                return (self.users(user) * self.items(items).mean(1)).sum(1)
        data = [(n % 20, torch.randint(900, (2 + n % 5,)), float(n % 2)) for n in range(800)]
        buckets = [list(range(at + n, at + 40, 5)) for at in range(0, 800, 40) for n in range(5)]
        model = Model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for epoch in range(30):
            for user, items, liked in DataLoader(data, batch_sampler=buckets):
                update(F.binary_cross_entropy_with_logits(model(user, items), liked), optimizer)
    """,
}
EVERY_TIME = (
    "gan",
    "adversarial-training",
    "distillation-warm-up-and-average",
    "compiled-with-a-script",
)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=() if n in EVERY_TIME or "lora" in n else pytest.mark.slow)
        for n in JOBS
    ],
)
def test_a_healthy_job_runs_to_its_end_and_gets_no_finding(name):
    write_job(JOBS[name], header=HEADER + NET)
    run = rehearse()
    assert run.ids("warn", "fail", "error") == [], run.text
    data = run.result("rehearsal.run")["data"]
    assert "end" in data["reached"]
    assert data["steps"] < 100
