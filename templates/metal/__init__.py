"""The Metal kernels. Both read any operands as stored, and decode, multiply and add in float32."""
