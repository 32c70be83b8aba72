"""The default policy's order, which learns from the traffic. The rest of the package sees only `LearnedOrder`."""
