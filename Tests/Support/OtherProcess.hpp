#pragma once

#include <Mila/Compute/Platform/Socket.hpp>
#include <Support/Basics.hpp>

/// This test program again, running one disabled test that answers its commands. It is killed with this object.
class OtherProcess {
public:
    using Socket = Detail::System::Socket;

    explicit OtherProcess(const std::string& test) {
        const std::string name = "mila-test-" + std::to_string(std::random_device()());
        const auto listener = Socket::listen(name);
        const ScopedVariable variable("MILA_TEST_SOCKET", name.c_str());
        process_.emplace(
            std::vector<std::string>{"--gtest_filter=" + test, "--gtest_also_run_disabled_tests", "--gtest_brief=1"});
        socket_ = listener->accept();
    }

    std::string operator()(const std::string& command) const {
        socket_->send({{command.begin(), command.end()}});
        const auto answer = socket_->receive();
        return answer ? std::string(answer->bytes.begin(), answer->bytes.end()) : "it has ended";
    }

    void kill() { process_.reset(); }

    /// The other side. An exception's message is the answer.
    static void serve(const std::function<std::string(const std::string&)>& answerTo) {
        const auto socket = Socket::connect(Detail::System::environment("MILA_TEST_SOCKET"));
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
    std::unique_ptr<Socket> socket_;
    std::optional<TestSystem::Child> process_;
};
