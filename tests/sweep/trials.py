"""Each feature on one case, against its reference."""

import traceback
from contextlib import contextmanager
from functools import partial

import numpy as np

import derivant as dv
from sweep.reference import Expected, Reference, evaluated, rows

ROUTES = (None, "loop", "stream", "contract", "colour")


class Trials:
    def __init__(self, case, *, traceable):
        self.case, self.kit, self.reference = case, case.kit, Reference(case)
        self.traceable = traceable
        self.faults = []

    def run(self):
        """A line for each wrong number, raw exception and needless refusal."""
        self.jacobians()
        self.weight_gradients()
        self.second_derivatives()
        self.partials()
        self.derivatives()
        self.simplified()
        return self.faults

    @contextmanager
    def trial(self, name, expected):
        """Gives the function to hand the result to. We may refuse what the framework cannot do."""

        def compare(actual):
            if not expected.accepts(actual):
                with np.printoptions(threshold=12, precision=6, linewidth=200):
                    self.faults.append(f"{name} is {actual}, against {expected}")

        try:
            yield compare
        except dv.DerivantError as error:
            message = str(error)
            excused = (
                ("does not apply" in message and "'loop'" not in message)
                or ("cannot be traced once" in message and not self.traceable)
                or ("cannot be differentiated" in message and not expected.framework_is_right)
            )
            if not excused:
                self.faults.append(f"{name} is refused: {message}")
        except Exception as error:  # whatever it is, a user would meet it raw
            files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
            is_ours = any(file.startswith(dv.__path__[0]) for file in files)
            # The user's own backward pass may raise where plain reverse mode does too.
            if is_ours or expected.reverse is not None:
                self.faults.append(f"{name} raises {traceback.format_exc(-3)}")

    def _evaluate(self, function, *arrays):
        return evaluated(self.kit, function)(*arrays)

    def _jacobian(self, weights):
        return dv.jacobian(partial(self.case.f, weights), self.case.x)

    def jacobians(self):
        weights, matrix = self.case.weights, self.reference.jacobian
        direction = self.reference.direction

        def members(route, weights):
            J = self._jacobian(weights)
            norms = J.squared_norm(per="input", route=route)
            return self.kit.xp.concatenate([J.dense(route=route), norms[None] ** 0.5])

        with_norms = matrix.mapped(lambda J: np.vstack([J, np.linalg.norm(J, axis=0)]))
        for route in ROUTES:
            with self.trial(f"the Jacobian by route {route}", with_norms) as compare:
                compare(self._evaluate(partial(members, route), weights))
        with self.trial("J @ v", matrix.mapped(lambda J: J @ self.kit.numpy(direction))) as compare:
            compare(self._evaluate(lambda w: self._jacobian(w) @ direction, weights))

    def _slope(self, function):
        gradient, direction = rows(self.kit, function), self.reference.direction
        return self._evaluate(lambda w: gradient(w) @ direction, self.case.weights)

    def weight_gradients(self):
        def norm(route, weights):
            return self._jacobian(weights).squared_norm(route=route)

        expected = self.reference.norm_slope
        for route in ROUTES[1:]:
            with self.trial(f"the weight gradient by route {route}", expected) as compare:
                compare(self._slope(partial(norm, route)))

    def second_derivatives(self):
        case, hessian = self.case, self.reference.hessian

        def dense(route, weights):
            return dv.hessian(partial(case.energy, weights), case.x).dense(route=route)

        for route in None, "loop", "colour":
            with self.trial(f"the Hessian by route {route}", hessian) as compare:
                compare(self._evaluate(partial(dense, route), case.weights))

        def laplacian(weights):
            return dv.laplacian(partial(case.energy, weights), case.x)

        results, result = evaluated(self.kit, laplacian), None
        with self.trial("the Laplacian", hessian.mapped(np.trace)) as compare:
            result = results(case.weights)
            compare(result.laplacian)
        if result is None:
            return
        with self.trial("the Laplacian's gradient", self.reference.gradient) as compare:
            compare(result.gradient)
        expected = self.reference.laplacian_slope(lambda w: results(w).laplacian)
        with self.trial("the Laplacian's weight gradient", expected) as compare:
            compare(self._slope(lambda w: laplacian(w).laplacian))

    def partials(self):
        case, size = self.case, self.case.x.shape[0]
        last, trace = dv.D(size - 1), sum(dv.D(i) ** 2 for i in range(size))

        def applied(weights):
            found = dv.partials(partial(case.energy, weights), case.x, [last**2, trace])
            return self.kit.xp.stack(found)

        expected = self.reference.hessian.mapped(lambda H: np.array([H[-1, -1], np.trace(H)]))
        with self.trial("the partial derivatives", expected) as compare:
            compare(self._evaluate(applied, case.weights))

    def derivatives(self):
        on_line, zero = self.reference.on_line, self.kit.array(0.0)
        previous = evaluated(self.kit, on_line)
        for order in 1, 2, 3:
            derivative, result = evaluated(self.kit, dv.derivative(on_line, order)), None
            expected = self.reference.derivative(order, previous)
            with self.trial(f"the derivative of order {order}", expected) as compare:
                result = derivative(zero)
                compare(result)
            if result is None:
                return
            previous = derivative

    def simplified(self):
        case, gradient = self.case, self.reference.gradient
        energy = partial(case.energy, case.weights)
        with self.trial("simplify's value", Expected(self._evaluate(energy, case.x), None)) as same:
            same(self._evaluate(dv.simplify(energy), case.x))
        with self.trial("the gradient of simplify", gradient) as compare:
            compare(self._evaluate(rows(self.kit, dv.simplify(energy)), case.x))
        with self.trial("simplify of the gradient", gradient) as compare:
            compare(self._evaluate(dv.simplify(rows(self.kit, energy)), case.x))
