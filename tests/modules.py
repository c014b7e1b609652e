"""Small modules with side effects, as text."""

import numpy as np

V = "tensor<4xf32>"
X = np.array([1, -2, 3, 0.5], "float32")


def send(result, value, token, channel):
    return (
        f'{result} = "stablehlo.send"({value}, {token}) {{is_host_transfer = true, channel_handle ='
        f" #stablehlo.channel_handle<handle = {channel}, type = 2>}}"
        f" : ({V}, !stablehlo.token) -> !stablehlo.token"
    )


def recv(result, token, channel):
    return (
        f'{result}:2 = "stablehlo.recv"({token}) {{is_host_transfer = true, channel_handle ='
        f" #stablehlo.channel_handle<handle = {channel}, type = 3>}}"
        f" : (!stablehlo.token) -> ({V}, !stablehlo.token)"
    )


def log(result, value, target="log"):
    return (
        f"{result} = stablehlo.custom_call @{target}({value}) {{has_side_effect = true}}"
        f" : ({V}) -> tensor<i32>"
    )


# Sends 2x, receives r, sends -(2x + r), and returns that squared. No token is returned.
TRANSFERS = f"""
func.func @main(%x: {V}) -> {V} {{
  %t0 = stablehlo.create_token : !stablehlo.token
  %a = stablehlo.add %x, %x : {V}
  {send("%t1", "%a", "%t0", 1)}
  {recv("%r", "%t1", 2)}
  %b = stablehlo.add %a, %r#0 : {V}
  %c = stablehlo.negate %b : {V}
  {send("%t2", "%c", "%r#1", 3)}
  %d = stablehlo.multiply %c, %c : {V}
  return %d : {V}
}}
"""

# Nothing uses or orders these calls: two are equal, one is in a callee and one in a loop.
UNUSED_CALLS = f"""
func.func private @inner(%v: {V}) {{
  {log("%0", "%v", "inner")}
  return
}}
func.func @main(%x: {V}) -> {V} {{
  %slow = stablehlo.exponential %x : {V}
  {log("%0", "%slow")}
  {log("%1", "%x")}
  {log("%2", "%x")}
  func.call @inner(%x) : ({V}) -> ()
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %loop:2 = stablehlo.while(%i = %zero, %v = %x) : tensor<i32>, {V} cond {{
    %two = stablehlo.constant dense<2> : tensor<i32>
    %more = stablehlo.compare LT, %i, %two : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  }} do {{
    %one = stablehlo.constant dense<1> : tensor<i32>
    %j = stablehlo.add %i, %one : tensor<i32>
    %w = stablehlo.add %v, %v : {V}
    {log("%3", "%w", "step")}
    stablehlo.return %j, %w : tensor<i32>, {V}
  }}
  %y = stablehlo.negate %x : {V}
  return %y : {V}
}}
"""
UNUSED_CALLS_MADE = [
    ("log", np.exp(X)),
    ("log", X),
    ("log", X),
    ("inner", X),
    ("step", 2 * X),
    ("step", 4 * X),
]


def recording(calls, *names, returns=None):
    """Callbacks that append their name and arguments to `calls`."""

    def one(name):
        return lambda *arrays: (calls.append((name, *arrays)), returns)[1]

    return {name: one(name) for name in names}


def assert_calls(calls, wanted):
    assert [call[0] for call in calls] == [call[0] for call in wanted]
    for ours, theirs in zip(calls, wanted, strict=True):
        np.testing.assert_allclose(ours[1:], theirs[1:], rtol=1e-6)
