// What tests with and without CUDA share.
#pragma once

#include <Mila/Compute/Compute.hpp>
#include <Support/System.hpp>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <filesystem>
#include <fstream>
#include <random>

using namespace Mila::Dnn::Compute;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

inline constexpr std::size_t kibi = 1024;
inline constexpr std::size_t mebi = kibi * kibi;
inline constexpr std::size_t gibi = kibi * mebi;

/// Sizes from 8 bytes to `most`, as many in each doubling.
inline std::size_t randomSize(std::mt19937_64& random, std::size_t most) {
    return static_cast<std::size_t>(
        std::exp2(std::uniform_real_distribution(3.0, std::log2(static_cast<double>(most)))(random)));
}

/// Beside the test program, where the build puts the data and the plug-in.
inline std::filesystem::path besideTests(const char* name) { return TestSystem::ownProgram().parent_path() / name; }

/// A file that is removed with this object.
struct TemporaryFile {
    explicit TemporaryFile(std::string_view content = {}) { std::ofstream(path, std::ios::binary) << content; }
    TemporaryFile(const TemporaryFile&) = delete;
    TemporaryFile& operator=(const TemporaryFile&) = delete;
    ~TemporaryFile() { std::remove(path.c_str()); }

    std::string path = testing::TempDir() + "mila-" + std::to_string(std::random_device()());
};

/// Sets a variable for the processes that a test starts.
struct ScopedVariable {
    ScopedVariable(const char* variable, const char* value) : name(variable) { TestSystem::setVariable(name, value); }
    ScopedVariable(const ScopedVariable&) = delete;
    ScopedVariable& operator=(const ScopedVariable&) = delete;
    ~ScopedVariable() { TestSystem::setVariable(name, nullptr); }
    const char* name;
};

#define SKIP_UNDER_QEMU(reason)                    \
    if (std::getenv("MILA_EMULATED") != nullptr) { \
        GTEST_SKIP() << "QEMU " reason;            \
    }

/// Runs `body` in a new process that has not touched the library. Its checks must hold, it must exit
/// normally, and what it writes to stderr must match `output`.
template <class Body> void inFreshProcess(Body body, const char* output = "^$") {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    const auto run = [&] {
        body();
        const auto& result = *testing::UnitTest::GetInstance()->current_test_info()->result();
        for (int part = 0; part < result.total_part_count(); ++part) {
            std::cerr << result.GetTestPartResult(part);
        }
        std::exit(result.Failed() ? 1 : 0);
    };
    EXPECT_EXIT(run(), testing::ExitedWithCode(0), output);
}
