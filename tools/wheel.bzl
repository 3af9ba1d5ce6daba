"""A wheel of the files that a library needs at run time."""

load("@python//:defs.bzl", "WHEEL_TAG")

def _wheel(ctx):
    portable = bool(ctx.attr.cc_sources)
    tag = WHEEL_TAG.replace("-linux_", "-manylinux_2_28_") if portable else WHEEL_TAG
    wheel = ctx.actions.declare_file("smalti-%s-%s.whl" % (ctx.attr.version, tag))
    runfiles = ctx.attr.library[DefaultInfo].default_runfiles.files.to_list()
    files = [f for f in runfiles if not (f.owner.workspace_name or portable and f.extension == "so")]
    layout = {"src/smalti/" + f.short_path: f.path for f in files}
    layout |= {f.short_path: f.path for f in ctx.files.metadata}
    ctx.actions.run(
        executable = ctx.executable.tool,
        arguments = [json.encode(layout), wheel.path],
        inputs = files + ctx.files.metadata + ctx.files.cc_sources,
        outputs = [wheel],
        mnemonic = "Wheel",
        # Zig keeps its objects, and the C++ library that it builds, in the user's cache.
        execution_requirements = {"no-sandbox": ""} if portable else {},
        use_default_shell_env = True,
    )
    return DefaultInfo(files = depset([wheel]))

wheel = rule(
    implementation = _wheel,
    attrs = {
        "library": attr.label(mandatory = True),
        "cc_sources": attr.label_list(allow_files = True, doc = "Makes it a manylinux wheel."),
        "metadata": attr.label_list(allow_files = True, doc = "pyproject.toml and what it reads."),
        "version": attr.string(mandatory = True, doc = "The build fails unless it is the package's."),
        "tool": attr.label(default = "//tools:build_wheel", executable = True, cfg = "exec"),
    },
)
