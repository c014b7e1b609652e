// Sends x to the host on channel 1, and returns x plus what the host answers on channel 2.
func.func @main(%x: tensor<4xf32> loc("x")) -> tensor<4xf32> {
  %start = stablehlo.create_token : !stablehlo.token
  %sent = "stablehlo.send"(%x, %start) {
    is_host_transfer = true, channel_handle = #stablehlo.channel_handle<handle = 1, type = 2>
  } : (tensor<4xf32>, !stablehlo.token) -> !stablehlo.token
  %answer:2 = "stablehlo.recv"(%sent) {
    is_host_transfer = true, channel_handle = #stablehlo.channel_handle<handle = 2, type = 3>
  } : (!stablehlo.token) -> (tensor<4xf32>, !stablehlo.token)
  %sum = stablehlo.add %x, %answer#0 : tensor<4xf32>
  return %sum : tensor<4xf32>
}
