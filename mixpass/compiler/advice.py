"""What a user can do about a refusal that brings no advice of its own."""

from mixpass.compiler.trace.trial import KEEP_APART

TO_FUSE = (
    "To be compiled, it must use tensor operations whose sizes follow from the number of tokens. To fuse experts, "
    "stack their weights and multiply by `weight[expert_ids]`, as docs/compiler.md shows under MoE blocks."
)
_ATTENTION = (
    "Write attention as softmax(scale * q @ k + mask) @ v, or with scaled_dot_product_attention. docs/families.md "
    "lists the forms that are paged."
)
_SAME_CODE = "A step holds any number of tokens, from many requests. Run the same code for every length."

BY_PASS = {
    "page_groups": "Compress whole groups of a fixed number of tokens. docs/families.md has the forms that are paged.",
    "fuse_latent_attention": _ATTENTION,
    "check_one_token": _SAME_CODE,
    "page_attention": (
        "Build the mask by comparing positions, so that it is causal or a causal window, and adds 0 or -inf. "
        "docs/families.md lists the forms that are paged."
    ),
    "bind_host_calls": "Pass it a tensor [batch, tokens, ...] first.",
    "check_tokenwise": f"{KEEP_APART} Remove this, or run it only `if self.training`.",
    "check_collectives": "Shard the model with transformers' `tp_size` or `ep_size`, as docs/devices.md shows.",
    "check_guards": f"{_SAME_CODE} A table that grows must be kept by a module of its own, and not change its rows.",
    "route_linears": "Multiply by `weight[expert_ids]` with torch.bmm, or load the model without `weights=`.",
}
