//! The CUDA driver, which is looked for at run time. Only a GPU can test this file.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use candle_core::{Context, Error, Result, bail};
use cudarc::driver::sys::{self, CUdevice_attribute::*, CUfunction_attribute::*};
use cudarc::driver::{CudaContext, CudaStream, DriverError, result};

use super::nccl::Communicator;
use super::{Driver, Graph, Language, Launch, Properties};
use crate::gpu::abi::{Address, KERNELS};

#[repr(align(16))]
struct Aligned<T: ?Sized>(T);

static FATBIN: &Aligned<[u8]> = &Aligned(*include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin")));

pub struct Nvidia {
    properties: Properties,
    stream: Arc<CudaStream>,
    /// Graphs are recorded apart, so that other threads can go on using the first stream meanwhile.
    recording_stream: Arc<CudaStream>,
    module: Handle<sys::CUmodule>,
    functions: HashMap<&'static str, Handle<sys::CUfunction>>,
    uses_graphs: bool,
    /// Whether a kernel may start before the last has ended.
    overlaps: bool,
    /// Present if it is one of several ranks.
    communicator: Option<Communicator>,
}

struct Recording {
    graph: Handle<sys::CUgraphExec>,
    stream: Arc<CudaStream>,
}

struct Handle<T>(T);

// SAFETY: the driver's handles belong to a context, not to a thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: modules and functions may be used from several threads at once, and a graph is used only under a lock.
unsafe impl<T> Sync for Handle<T> {}

/// Makes driver calls, from whichever thread this is.
fn call<T>(stream: &CudaStream, what: &str, calls: impl FnOnce() -> DriverResult<T>) -> Result<T> {
    stream.context().bind_to_thread().and_then(|()| calls()).map_err(|error| failure(what, error))
}

type DriverResult<T> = std::result::Result<T, DriverError>;

fn failure(what: &str, error: DriverError) -> Error {
    Error::msg(format!("CUDA failed to {what}: {error}"))
}

impl Nvidia {
    /// A driver that is there and broken counts, so that its error is shown and the CPU doesn't silently stand in.
    pub fn is_present() -> bool {
        use sys::CUresult::{CUDA_ERROR_NO_DEVICE, CUDA_ERROR_STUB_LIBRARY};
        // SAFETY: this only loads the driver's library. Without it, cudarc's other functions would panic.
        let has_driver = unsafe { sys::is_culib_present() };
        has_driver
            && !matches!(
                CudaContext::device_count(),
                Ok(0) | Err(DriverError(CUDA_ERROR_NO_DEVICE | CUDA_ERROR_STUB_LIBRARY))
            )
    }

    /// The first GPU that `CUDA_VISIBLE_DEVICES` allows.
    pub fn open() -> Result<Self> {
        Self::open_nth(0)
    }

    /// The first `count` of them, as ranks.
    pub fn open_linked(count: usize) -> Result<Vec<Self>> {
        let first = Self::open()?;
        let present = call(&first.stream, "count the GPUs", CudaContext::device_count)?;
        if count > present as usize {
            bail!("{count} ranks need as many GPUs, and this process can see {present}");
        }
        let mut gpus = std::iter::once(Ok(first)).chain((1..count).map(Self::open_nth)).collect::<Result<Vec<_>>>()?;
        gpus.iter_mut().zip(Communicator::group(count)?).for_each(|(gpu, own)| gpu.communicator = Some(own));
        Ok(gpus)
    }

    fn open_nth(ordinal: usize) -> Result<Self> {
        if !Self::is_present() {
            bail!("there is no NVIDIA GPU, or no driver for it: see what nvidia-smi says, or pass --device cpu");
        }
        let switched_off = std::env::var("TALLOW_CUDA_OFF").unwrap_or_default();
        let open = || -> DriverResult<_> {
            let context = CudaContext::new(ordinal)?;
            let properties = Properties {
                name: context.name()?,
                language: Language::Cuda,
                multiprocessors: context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
                shared_bytes: context.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
                has_warpgroups: context.compute_capability()? == (9, 0) && !switched_off.contains("warpgroups"),
            };
            Ok((properties, context.compute_capability()?.0, context.new_stream()?, context.new_stream()?))
        };
        let (properties, generation, stream, recording_stream) =
            open().map_err(|error| failure("start (--device cpu does without it)", error))?;
        if generation < 8 {
            bail!("the {} is older than the kernels' sm_80: pass --device cpu", properties.name);
        }

        // SAFETY: the image is a whole fatbin.
        let load = || unsafe { result::module::load_data(FATBIN.0.as_ptr().cast()) };
        let module = call(&stream, "load the kernels (is the driver older than this build's nvcc?)", load)?;
        let find = |&kernel: &&'static str| {
            let name = CString::new(kernel).map_err(Error::wrap)?;
            // SAFETY: the module is loaded, and so the function is valid.
            call(&stream, kernel, || unsafe {
                let function = result::module::get_function(module, name)?;
                let limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
                result::function::set_function_attribute(function, limit, properties.shared_bytes as i32)?;
                Ok((kernel, Handle(function)))
            })
        };
        let functions = KERNELS.iter().map(find).collect::<Result<_>>()?;
        let (uses_graphs, overlaps) =
            (!switched_off.contains("graphs"), generation >= 9 && !switched_off.contains("overlap"));
        Ok(Self {
            properties,
            stream,
            recording_stream,
            module: Handle(module),
            functions,
            uses_graphs,
            overlaps,
            communicator: None,
        })
    }

    fn launch(&self, launch: &Launch, stream: &CudaStream) -> Result<()> {
        if let Some((sum, communicator)) = launch.as_sum().zip(self.communicator.as_ref()) {
            return communicator.sum(sum, stream);
        }
        let function = self.functions.get(launch.kernel).context("an unknown kernel")?;
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0],
            gridDimY: launch.grid[1],
            gridDimZ: launch.grid[2],
            blockDimX: launch.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes as u32,
            hStream: stream.cu_stream(),
            attrs: &raw mut overlap,
            numAttrs: self.overlaps.into(),
        };
        let mut parameters = [launch.args.as_ptr().cast_mut().cast::<c_void>()];
        // SAFETY: every kernel has one parameter, laid out as `args` is, which the driver copies. The addresses in it
        // are of live allocations, which the back end has sized for the shapes that it checked.
        let status = unsafe { sys::cuLaunchKernelEx(&config, function.0, parameters.as_mut_ptr(), null_mut()) };
        status.result().map_err(|error| failure(&format!("launch {}", launch.kernel), error))
    }
}

impl Driver for Nvidia {
    fn properties(&self) -> Properties {
        self.properties.clone()
    }

    fn free_memory(&self) -> Result<u64> {
        call(&self.stream, "measure its memory", || Ok(result::mem_get_info()?.0 as u64))
    }

    fn allocate(&self, bytes: usize) -> Result<Address> {
        // SAFETY: the memory is only ever reached through the driver and kernels.
        call(&self.stream, "allocate", || unsafe { result::malloc_sync(bytes) }.map(Address))
    }

    fn free(&self, address: Address) {
        // SAFETY: the address came from `allocate`, is freed once, and is no longer in use when the stream is idle.
        let free = || self.stream.synchronize().and_then(|()| unsafe { result::free_sync(address.0) });
        // It fails only if the context is broken, which the next call will report.
        drop(call(&self.stream, "free", free));
    }

    fn upload(&self, to: Address, bytes: &[u8]) -> Result<()> {
        call(&self.stream, "upload", || {
            // SAFETY: `bytes` is borrowed until the copy has ended.
            unsafe { result::memcpy_htod_async(to.0, bytes, self.stream.cu_stream()) }?;
            self.stream.synchronize()
        })
    }

    fn download(&self, from: Address, bytes: &mut [u8]) -> Result<()> {
        call(&self.stream, "compute", || {
            // SAFETY: `bytes` is borrowed until the copy has ended.
            unsafe { result::memcpy_dtoh_async(bytes, from.0, self.stream.cu_stream()) }?;
            self.stream.synchronize()
        })
    }

    fn run(&self, launches: &[Launch]) -> Result<()> {
        call(&self.stream, "launch", || Ok(()))?;
        launches.iter().try_for_each(|launch| self.launch(launch, &self.stream))
    }

    fn is_idle(&self) -> Result<bool> {
        self.communicator.iter().try_for_each(Communicator::check)?;
        // SAFETY: the stream is live.
        call(&self.stream, "compute", || match unsafe { sys::cuStreamQuery(self.stream.cu_stream()) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => status.result().map(|()| true),
        })
    }

    fn record(&self, launches: &[Launch]) -> Result<Option<Box<dyn Graph>>> {
        if !self.uses_graphs {
            return Ok(None);
        }
        let stream = &self.recording_stream;
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        call(stream, "begin a graph", || stream.begin_capture(mode))?;
        let launched = launches.iter().try_for_each(|launch| self.launch(launch, stream));
        // SAFETY: the stream is capturing, and what is instantiated doesn't depend on the graph that it came from.
        let graph = call(stream, "make a graph", || unsafe {
            let (graph, mut ready) = (result::stream::end_capture(stream.cu_stream())?, null_mut());
            let status = sys::cuGraphInstantiateWithFlags(&mut ready, graph, 0).result();
            result::graph::destroy(graph).and(status).map(|()| Handle(ready))
        });
        let recording = graph.map(|graph| Recording { graph, stream: Arc::clone(&self.stream) });
        Ok(Some(Box::new(launched.and(recording)?)))
    }
}

impl Graph for Recording {
    fn replay(&self) -> Result<()> {
        // SAFETY: a graph is replayed only in place of the very launches that it holds.
        call(&self.stream, "replay a graph", || unsafe { result::graph::launch(self.graph.0, self.stream.cu_stream()) })
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once, and the driver lets a replay that is under way finish.
        drop(call(&self.stream, "destroy a graph", || unsafe { result::graph::exec_destroy(self.graph.0) }));
    }
}

impl Drop for Nvidia {
    fn drop(&mut self) {
        self.communicator = None;
        // SAFETY: none of its kernels runs once the stream is idle.
        let unload = || self.stream.synchronize().and_then(|()| unsafe { result::module::unload(self.module.0) });
        drop(call(&self.stream, "unload the kernels", unload));
    }
}
