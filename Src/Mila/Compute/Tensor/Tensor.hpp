// Buffers, views, and what moves data between them.
#pragma once

#include <Mila/Compute/Resources/Budget.hpp>
#include <Mila/Compute/Resources/DryRunMemoryResource.hpp>
#include <Mila/Compute/Resources/Region.hpp>
#include <Mila/Compute/Tensor/Copy.hpp>
#include <Mila/Compute/Tensor/GrowingBuffer.hpp>
#include <Mila/Compute/Tensor/Load.hpp>
#include <Mila/Compute/Tensor/Managed.hpp>
#include <Mila/Compute/Tensor/Printing.hpp>
#include <Mila/Compute/Tensor/Scratch.hpp>
#include <Mila/Compute/Tensor/UniqueBlock.hpp>
