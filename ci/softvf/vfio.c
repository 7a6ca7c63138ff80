/* The calls through which a program reaches /dev/vfio (Linux's Documentation/driver-api/vfio.rst). Others go on to the kernel.
 *
 * Function N is alone in group N. Its file is a memfd, so that mmap and pread need no help. */
#undef _FORTIFY_SOURCE
#include "model.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/pci_regs.h>
#include <linux/vfio.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

enum { MAX_DESCRIPTORS = 1 << 16, MAX_MAPPINGS = 1024, CONFIG_LEN = 4096, MSIX_CAPABILITY = 0x70, MSIX_BAR = 3, REGION_SHIFT = 40 };
static const off_t CONFIG = (off_t)VFIO_PCI_CONFIG_REGION_INDEX << REGION_SHIFT;

enum kind { NOT_OURS, CONTAINER, GROUP, DEVICE };

/* Read without the lock, which a child of fork may find taken for good. */
static struct { uint8_t kind, index; } files[MAX_DESCRIPTORS];
static pid_t process;

static struct mapping {
	int container;
	uint64_t address, len;
	uint8_t *start;
} mappings[MAX_MAPPINGS];
static size_t mapping_count;

static enum kind kind_of(int file)
{
	enum kind kind = file >= 0 && file < MAX_DESCRIPTORS ? LOAD(&files[file].kind) : NOT_OURS;

	return kind && process == getpid() ? kind : NOT_OURS;
}

static int fail(int error)
{
	errno = error;
	return -1;
}

static int new_file(enum kind kind, int index)
{
	int file = memfd_create("softvf", MFD_CLOEXEC);

	process = getpid();
	files[file].index = index;
	STORE(&files[file].kind, kind);
	return file;
}

/* What the IOMMU makes of an access. A function that is no bus master makes none. */
void *reach(struct vf *vf, uint64_t address, size_t len)
{
	static size_t last;

	for (size_t tried = 0; vf->is_master && tried < mapping_count; tried++, last++) {
		struct mapping *it = &mappings[last = last < mapping_count ? last : 0];

		if (it->container == vf->container && address - it->address < it->len && len <= it->address + it->len - address)
			return it->start + (address - it->address);
	}
	if (vf->is_master) {
		complain(vf, "DMA to %#lx, which is not mapped", address);
		vf->now.is_stopped = true;
	}
	return NULL;
}

static void forget_mappings(int container, uint64_t address, uint64_t len)
{
	for (size_t i = mapping_count; i--;)
		if (mappings[i].container == container && mappings[i].address - address < len)
			mappings[i] = mappings[--mapping_count];
}

static int container_ioctl(int file, unsigned long request, void *argument)
{
	struct vfio_iommu_type1_dma_map *map = argument;
	struct vfio_iommu_type1_dma_unmap *unmap = argument;

	switch (request) {
	case VFIO_GET_API_VERSION:
		return VFIO_API_VERSION;
	case VFIO_CHECK_EXTENSION:
	case VFIO_SET_IOMMU: {
		bool has_it = (uintptr_t)argument == VFIO_TYPE1_IOMMU || (uintptr_t)argument == VFIO_TYPE1v2_IOMMU;

		return request == VFIO_CHECK_EXTENSION ? has_it : has_it ? 0 : fail(ENODEV);
	}
	case VFIO_IOMMU_MAP_DMA:
		if ((map->iova | map->vaddr | map->size) % 4096 || !map->size)
			return fail(EINVAL);
		for (struct mapping *it = mappings; it < mappings + mapping_count; it++)
			if (it->container == file && it->address < map->iova + map->size && map->iova < it->address + it->len)
				return fail(EEXIST);
		/* DPDK maps each page by itself, at the address that it has in the process. */
		for (struct mapping *it = mappings; it < mappings + mapping_count && map->iova == map->vaddr; it++)
			if (it->container == file && it->address + it->len == map->iova && it->start + it->len == (uint8_t *)map->vaddr)
				return it->len += map->size, 0;
		if (has_low_memlock || mapping_count == MAX_MAPPINGS)
			return fail(has_low_memlock ? ENOMEM : ENOSPC);
		mappings[mapping_count++] = (struct mapping){ file, map->iova, map->size, (uint8_t *)map->vaddr };
		return 0;
	case VFIO_IOMMU_UNMAP_DMA:
		EACH_VF(vf)
			for (struct queue *queue = vf->now.rx; queue < vf->now.rx + MAX_QUEUES; queue++)
				if (vf->is_master && vf->container == file && queue->is_enabled && queue->address - unmap->iova < unmap->size)
					complain(vf, "the ring of an enabled queue is unmapped");
		forget_mappings(file, unmap->iova, unmap->size);
		return 0;
	}
	return fail(ENOTTY);
}

static int vector_count(const struct vf *vf)
{
	return vf->is_ice ? MAX_VECTORS : 5;
}

static int open_device(struct vf *vf)
{
	uint8_t config[PCI_CFG_SPACE_SIZE] = {
		[PCI_STATUS] = PCI_STATUS_CAP_LIST, [PCI_CAPABILITY_LIST] = MSIX_CAPABILITY, [PCI_BASE_ADDRESS_0] = PCI_BASE_ADDRESS_MEM_TYPE_64,
		[MSIX_CAPABILITY] = PCI_CAP_ID_MSIX, [MSIX_CAPABILITY + PCI_MSIX_FLAGS] = vector_count(vf) - 1, [MSIX_CAPABILITY + PCI_MSIX_TABLE] = MSIX_BAR,
	};

	if (vf->bar || vf->container < 0 || vf->is_removed || plug(vf))
		return fail(vf->bar ? EBUSY : ENODEV);
	vf->file = new_file(DEVICE, vf->index);
	if (ftruncate(vf->file, CONFIG + CONFIG_LEN) || syscall(SYS_pwrite64, vf->file, config, sizeof(config), CONFIG) < 0)
		abort();
	vf->bar = mmap(NULL, BAR_LEN, PROT_READ | PROT_WRITE, MAP_SHARED, vf->file, 0);
	reset(vf, false, 0);
	return vf->file;
}

static int group_ioctl(struct vf *vf, unsigned long request, void *argument)
{
	switch (request) {
	case VFIO_GROUP_GET_STATUS:
		((struct vfio_group_status *)argument)->flags =
			(is_unviable ? 0 : VFIO_GROUP_FLAGS_VIABLE) | (vf->container < 0 ? 0 : VFIO_GROUP_FLAGS_CONTAINER_SET);
		return 0;
	case VFIO_GROUP_SET_CONTAINER:
		vf->container = *(int *)argument;
		return 0;
	case VFIO_GROUP_GET_DEVICE_FD:
		return open_device(vf);
	}
	return fail(ENOTTY);
}

static void set_event(int *event, int file)
{
	if (*event >= 0)
		close(*event);
	*event = file < 0 ? -1 : fcntl(file, F_DUPFD_CLOEXEC, 0);
}

static int set_interrupts(struct vf *vf, const struct vfio_irq_set *set)
{
	const int *events = (const int *)set->data;
	bool has_events = set->flags & VFIO_IRQ_SET_DATA_EVENTFD;

	if (set->index == VFIO_PCI_REQ_IRQ_INDEX) {
		set_event(&vf->request, has_events ? *events : -1);
		return 0;
	}
	if (set->index != VFIO_PCI_MSIX_IRQ_INDEX || set->start || set->count > (unsigned)vector_count(vf))
		return fail(EINVAL);
	for (unsigned i = 0; i < MAX_VECTORS; i++)
		set_event(&vf->interrupts[i], has_events && i < set->count ? events[i] : -1);
	return 0;
}

static int device_ioctl(struct vf *vf, unsigned long request, void *argument)
{
	struct vfio_device_info *device = argument;
	struct vfio_region_info *region = argument;
	struct vfio_irq_info *interrupt = argument;

	switch (request) {
	case VFIO_DEVICE_GET_INFO:
		device->flags = VFIO_DEVICE_FLAGS_PCI | VFIO_DEVICE_FLAGS_RESET;
		device->num_regions = VFIO_PCI_NUM_REGIONS;
		device->num_irqs = VFIO_PCI_NUM_IRQS;
		return 0;
	case VFIO_DEVICE_GET_REGION_INFO:
		region->offset = (uint64_t)region->index << REGION_SHIFT;
		region->size = region->index == 0 ? BAR_LEN : region->index == VFIO_PCI_CONFIG_REGION_INDEX ? CONFIG_LEN : 0;
		region->flags = VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE | (region->index ? 0 : VFIO_REGION_INFO_FLAG_MMAP);
		return 0;
	case VFIO_DEVICE_GET_IRQ_INFO:
		interrupt->flags = VFIO_IRQ_INFO_EVENTFD;
		interrupt->count = interrupt->index == VFIO_PCI_MSIX_IRQ_INDEX ? vector_count(vf) : interrupt->index == VFIO_PCI_REQ_IRQ_INDEX;
		return 0;
	case VFIO_DEVICE_SET_IRQS:
		return set_interrupts(vf, argument);
	case VFIO_DEVICE_RESET:
		if (vf->is_removed || vf->lacks_flr)
			return fail(ENOTTY);
		reset(vf, false, 0);
		return 0;
	}
	return fail(ENOTTY);
}

EXPORT int ioctl(int file, unsigned long request, ...)
{
	va_list arguments;

	va_start(arguments, request);
	void *argument = va_arg(arguments, void *);
	enum kind kind = kind_of(file);

	va_end(arguments);
	if (!kind)
		return syscall(SYS_ioctl, file, request, argument);
	LOCKED;
	struct vf *vf = &vfs[files[file].index];

	return kind == CONTAINER ? container_ioctl(file, request, argument) : (kind == GROUP ? group_ioctl : device_ioctl)(vf, request, argument);
}

static int open_node(const char *name)
{
	LOCKED;
	int index = atoi(name);

	configure();
	if (!strcmp(name, "vfio"))
		return new_file(CONTAINER, 0);
	if (*name < '0' || *name > '9' || index >= vf_count || vfs[index].is_group_open)
		return fail(*name < '0' || *name > '9' || index >= vf_count ? ENOENT : EBUSY);
	vfs[index].is_group_open = true;
	return new_file(GROUP, index);
}

EXPORT int open(const char *path, int flags, ...)
{
	static const char folder[] = "/dev/vfio/";
	va_list arguments;

	va_start(arguments, flags);
	mode_t mode = va_arg(arguments, mode_t);

	va_end(arguments);
	return strncmp(path, folder, strlen(folder)) ? syscall(SYS_openat, AT_FDCWD, path, flags, mode) : open_node(path + strlen(folder));
}

EXPORT int open64(const char *path, int flags, ...) __attribute__((alias("open")));

/* DPDK looks whether the folder is there. */
EXPORT DIR *opendir(const char *path)
{
	int file = open(strcmp(path, "/dev/vfio") ? path : "/dev", O_RDONLY | O_DIRECTORY | O_CLOEXEC, 0);

	return file < 0 ? NULL : fdopendir(file);
}

EXPORT ssize_t pwrite(int file, const void *bytes, size_t len, off_t offset)
{
	if (kind_of(file) == DEVICE && offset == CONFIG + PCI_COMMAND && len) {
		LOCKED;
		vfs[files[file].index].is_master = *(const uint8_t *)bytes & PCI_COMMAND_MASTER;
	}
	return syscall(SYS_pwrite64, file, bytes, len, offset);
}

EXPORT ssize_t pwrite64(int file, const void *bytes, size_t len, off_t offset) __attribute__((alias("pwrite")));

static void close_device(struct vf *vf)
{
	reset(vf, false, 0);
	unplug(vf);
	munmap(vf->bar, BAR_LEN);
	vf->bar = NULL;
	vf->is_master = false;
	set_event(&vf->request, -1);
	for (int i = 0; i < MAX_VECTORS; i++)
		set_event(&vf->interrupts[i], -1);
}

EXPORT int close(int file)
{
	enum kind kind = kind_of(file);

	if (kind) {
		LOCKED;
		struct vf *vf = &vfs[files[file].index];

		STORE(&files[file].kind, NOT_OURS);
		if (kind == DEVICE)
			close_device(vf);
		else if (kind == GROUP)
			vf->is_group_open = false, vf->container = -1;
		else
			forget_mappings(file, 0, UINT64_MAX);
	}
	return syscall(SYS_close, file);
}
