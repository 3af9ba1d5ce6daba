load("//tools:defs.bzl", "smalti_package")

smalti_package(
    name = "integration",
    test_deps = [
        "//:smalti",
        "//jaxlib_ext:test_util",
        "//mosaic:test_util",
        "//pallas/compat:test_util",
    ],
    visibility = [
        "//:__pkg__",
        "//cli:__pkg__",
        "//pallas/check:__pkg__",
        "//pallas/profile:__pkg__",
    ],
    deps = [
        "//jaxlib_ext",
        "//jaxlib_ext/jaxprs",
        "//mosaic",
        "//mosaic/analysis",
        "//mosaic/cpu:pipeline",
        "//mosaic/cpu/llvm",
        "//mosaic/ir",
        "//mosaic/passes",
        "//mosaic/sanitize",
        "//pallas",
        "//pallas/compat",
        "//pallas/frontend",
        "//pallas/frontend:base",
        "//pallas/frontend:calls",
    ],
)
