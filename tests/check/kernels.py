"""Attention, normalisation and cross-entropy as kernel authors write them, sound or with a bug.

Each takes arrays of low precision, computes in float32, and rounds where a fused kernel does.
"""


class Kernels:
    def __init__(self, kit):
        self.kit, self.xp = kit, kit.xp

    def cast(self, x, dtype):
        return x.astype(dtype) if self.kit.name == "jax" else x.to(dtype)

    def wide(self, x):
        return self.cast(x, self.xp.promote_types(x.dtype, self.xp.float32))

    def softmax(self, scores):
        exponentials = self.xp.exp(scores - self.xp.amax(scores, -1)[..., None])
        return exponentials / exponentials.sum(-1)[..., None]

    def plain_rms_norm(self, x, w):
        return x * ((x * x).mean(-1)[:, None] + 1e-6) ** -0.5 * w

    def rms_norm(self, *, narrow_sum=False):
        def normalised(x):
            inverse = ((self.wide(x) ** 2).mean(-1)[:, None] + 1e-6) ** -0.5
            return self.wide(x) * inverse, inverse

        def forward(x, w):
            return self.cast(normalised(x)[0] * self.wide(w), x.dtype)

        def backward(x, w, u):
            h, inverse = normalised(x)
            g = self.wide(u) * self.wide(w)
            dx = (g - h * (g * h).mean(-1)[:, None]) * inverse
            terms = self.wide(u) * h
            dw = self.running_sum(self.cast(terms, w.dtype)) if narrow_sum else terms.sum(0)
            return self.cast(dx, x.dtype), self.cast(dw, w.dtype)

        return self.kit.custom(forward, backward, "RMSNorm")

    def running_sum(self, rows):
        if self.kit.name == "torch":
            return sum(rows.unbind())
        import jax

        return jax.lax.scan(lambda total, row: (total + row, None), 0 * rows[0], rows)[0]

    def plain_attention(self, q, k, v):
        return self.softmax(q @ k.mT / q.shape[-1] ** 0.5) @ v

    def attention(self, *, key_factor=1.0):
        def weights(q, k):
            return self.softmax(self.wide(q) @ self.wide(k).mT / q.shape[-1] ** 0.5)

        def product(a, b):
            return self.wide(self.cast(a, b.dtype)) @ self.wide(b)

        def forward(q, k, v):
            return self.cast(product(weights(q, k), v), q.dtype)

        def backward(q, k, v, u):
            p = weights(q, k)
            delta = (self.wide(u) * self.wide(forward(q, k, v))).sum(-1)[..., None]
            ds = p * (product(u, v.mT) - delta) / q.shape[-1] ** 0.5
            gradients = product(ds, k), key_factor * product(ds.mT, q), product(p.mT, u)
            return tuple(self.cast(g, q.dtype) for g in gradients)

        return self.kit.custom(forward, backward, "Attention")

    def plain_cross_entropy(self, logits, targets):
        shifted = logits - self.xp.amax(logits, -1)[:, None]
        return (self.xp.log(self.xp.exp(shifted).sum(-1)) - (shifted * targets).sum(-1)).mean()

    def cross_entropy(self, *, factor=1.0):
        def forward(logits, targets):
            return self.cast(self.plain_cross_entropy(self.wide(logits), targets), logits.dtype)

        def backward(logits, targets, u):
            gradient = (self.softmax(self.wide(logits)) - targets) * self.wide(u) / len(logits)
            return self.cast(factor * gradient, logits.dtype), 0 * targets

        return self.kit.custom(forward, backward, "CrossEntropy")

    def upcast(self, reference):
        """A reference that computes in float32, and rounds only its result."""
        return lambda *xs: self.cast(reference(*map(self.wide, xs)), xs[0].dtype)
