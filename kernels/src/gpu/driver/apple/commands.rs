//! Launches as Metal's command buffers.

use std::collections::HashMap;
use std::ptr::NonNull;

use candle_core::{Context, Error, Result, bail};
use objc2::rc::autoreleasepool;
use objc2_foundation::NSString;
use objc2_metal::*;

use super::{Launch, Object, failure};

/// Few enough that the GPU starts while the rest of a step is encoded, and that the screen gets its turns: macOS
/// ends a command buffer that keeps it waiting.
const LAUNCHES_PER_BUFFER: usize = 16;

pub struct Commands {
    queue: Object<dyn MTLCommandQueue>,
    library: Object<dyn MTLLibrary>,
    /// Built when first used, as a model needs few of them. The start-up check leaves those in Metal's own cache.
    pipelines: HashMap<&'static str, Object<dyn MTLComputePipelineState>>,
    /// Each with the fence that it updates when it ends.
    running: Vec<(Object<dyn MTLCommandBuffer>, Object<dyn MTLFence>)>,
    /// It lasts, as a kernel that was cut short may have left counters that the next relies on.
    fault: Option<String>,
}

impl Commands {
    pub fn new(queue: Object<dyn MTLCommandQueue>, library: Object<dyn MTLLibrary>) -> Self {
        Self { queue, library, pipelines: HashMap::new(), running: Vec::new(), fault: None }
    }

    pub fn start(&mut self, launches: &[Launch]) -> Result<()> {
        launches.chunks(LAUNCHES_PER_BUFFER).try_for_each(|launches| autoreleasepool(|_| self.commit(launches)))
    }

    pub fn finish(&mut self) -> Result<()> {
        autoreleasepool(|_| {
            // The last ends last, so that this sleeps only once.
            for (buffer, _) in self.running.drain(..).rev() {
                buffer.waitUntilCompleted();
                if let Some(error) = buffer.error() {
                    self.fault = Some(failure("compute", &error).to_string());
                }
            }
        });
        self.fault.clone().map_or(Ok(()), |fault| Err(Error::msg(fault)))
    }

    /// Metal tracks none of the memory, so barriers order the launches, and fences the command buffers.
    fn commit(&mut self, launches: &[Launch]) -> Result<()> {
        // An encoder that is dropped before it has ended aborts the process, so all that can fail comes first.
        launches.iter().try_for_each(|launch| self.build(launch))?;
        let fence = self.queue.device().newFence().context("Metal failed to make a fence")?;
        let buffer = self.queue.commandBuffer().context("Metal failed to make a command buffer")?;
        let encoder = buffer.computeCommandEncoderWithDispatchType(MTLDispatchType::Concurrent);
        let encoder = encoder.context("Metal failed to make an encoder")?;
        if let Some((_, earlier)) = self.running.last() {
            encoder.waitForFence(earlier);
        }
        for launch in launches {
            encoder.setComputePipelineState(&self.pipelines[launch.kernel]);
            // SAFETY: every kernel has one buffer, laid out as `args` is, which Metal copies. The addresses in it are
            // of resident buffers, which the back end has sized for the shapes that it checked. The queue has checked
            // the shared memory against the device's.
            unsafe {
                encoder.setBytes_length_atIndex(NonNull::from(&launch.args[..]).cast(), launch.args.len(), 0);
                encoder.setThreadgroupMemoryLength_atIndex(launch.shared_bytes, 0);
            }
            let [width, height, depth] = launch.grid.map(|size| size as usize);
            let threads = MTLSize { width: launch.threads, height: 1, depth: 1 };
            encoder.dispatchThreadgroups_threadsPerThreadgroup(MTLSize { width, height, depth }, threads);
            encoder.memoryBarrierWithScope(MTLBarrierScope::Buffers);
        }
        encoder.updateFence(&fence);
        encoder.endEncoding();
        buffer.commit();
        self.running.push((buffer, fence));
        Ok(())
    }

    fn build(&mut self, &Launch { kernel, threads, .. }: &Launch) -> Result<()> {
        if self.pipelines.contains_key(kernel) {
            return Ok(());
        }
        let function = self.library.newFunctionWithName(&NSString::from_str(kernel)).context("an unknown kernel")?;
        let pipeline = self.queue.device().newComputePipelineStateWithFunction_error(&function);
        let pipeline = pipeline.map_err(|error| failure(&format!("build {kernel}"), &error))?;
        // Metal would skip such a launch without a word.
        if threads > pipeline.maxTotalThreadsPerThreadgroup() {
            bail!("this GPU can't run {kernel} with {threads} threads");
        }
        if pipeline.threadExecutionWidth() != 32 {
            bail!("this GPU runs {kernel} in SIMD-groups of {}, and it needs 32", pipeline.threadExecutionWidth());
        }
        self.pipelines.insert(kernel, pipeline);
        Ok(())
    }
}
