#pragma once

#include <Mila/Compute/Platform/Socket.hpp>
#include <Support/Basics.hpp>

#include <spawn.h>
#include <sys/wait.h>

#include <csignal>

/// This test program again, running one disabled test that answers its commands. It is killed with this object.
class OtherProcess {
public:
    using Socket = Detail::System::Socket;

    explicit OtherProcess(const std::string& test) {
        const std::string name = "mila-test-" + std::to_string(std::random_device()());
        const auto listener = Socket::listen(name);
        const ScopedVariable variable("MILA_TEST_SOCKET", name.c_str());
        std::array<std::string, 4> words{testing::internal::GetArgvs().front(), "--gtest_filter=" + test,
                                         "--gtest_also_run_disabled_tests", "--gtest_brief=1"};
        const std::array<char*, 5> arguments{words[0].data(), words[1].data(), words[2].data(), words[3].data()};
        if (posix_spawnp(&process_, arguments[0], nullptr, nullptr, arguments.data(), environ) != 0) {
            throw std::runtime_error("cannot start another process");
        }
        socket_ = listener->accept();
    }

    OtherProcess(const OtherProcess&) = delete;
    OtherProcess& operator=(const OtherProcess&) = delete;
    ~OtherProcess() { kill(); }

    std::string operator()(const std::string& command) const {
        socket_->send({{command.begin(), command.end()}});
        const auto answer = socket_->receive();
        return answer ? std::string(answer->bytes.begin(), answer->bytes.end()) : "it has ended";
    }

    void kill() {
        if (process_ != 0) {
            ::kill(process_, SIGKILL);
            waitpid(std::exchange(process_, 0), nullptr, 0);
        }
    }

    /// The other side. An exception's message is the answer.
    static void serve(const std::function<std::string(const std::string&)>& answerTo) {
        const auto socket = Socket::connect(std::string(Detail::System::environment("MILA_TEST_SOCKET")));
        ASSERT_NE(socket, nullptr) << "only another test starts this one";
        while (const auto command = socket->receive()) {
            std::string answer;
            try {
                answer = answerTo({command->bytes.begin(), command->bytes.end()});
            } catch (const std::exception& error) {
                answer = error.what();
            }
            socket->send({{answer.begin(), answer.end()}});
        }
    }

private:
    pid_t process_ = 0;
    std::unique_ptr<Socket> socket_;
};
