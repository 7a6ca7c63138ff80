/* The part of sysfs that a real device has, in a folder that lasts as long as the process. */
#include "model.h"

#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <stdarg.h>
#include <sys/stat.h>

static char root[] = "/tmp/softnic-XXXXXX";
static pid_t owner;

/* Creates a file and the folders above it, and returns it open. */
__attribute__((format(printf, 2, 3))) static int create(const char *contents, const char *format, ...)
{
	char path[PATH_MAX];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(path, sizeof(path), format, arguments);
	va_end(arguments);
	for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
		*slash = '\0';
		mkdir(path, 0755);
	}
	int file = open(path, O_CREAT | O_WRONLY | O_CLOEXEC, 0644);

	dprintf(file, "%s\n", contents);
	return file;
}

void sysfs_add(struct device *device)
{
	const char *interface = *device->wire ? device->wire : "unplugged";
	char *own = device->ibv.ibdev_path, pci[64], link[PATH_MAX], mac[32];

	if (!owner && mkdtemp(root))
		owner = getpid();
	snprintf(own, IBV_SYSFS_PATH_MAX, "%s/soft%d", root, device->index);
	snprintf(pci, sizeof(pci), "%s/0000:5e:00.%d", root, device->index);
	snprintf(mac, sizeof(mac), "02:50:4d:00:00:%02x", device->index);

	close(create("4: ACTIVE", "%s/ports/1/state", own));
	close(create(model.infiniband ? "InfiniBand" : "Ethernet", "%s/ports/1/link_layer", own));
	close(create("-1", "%s/numa_node", pci));
	close(create(mac, "%s/net/%s/address", pci, interface));
	close(create("0", "%s/net/%s/dev_port", pci, interface));
	device->drop_file = model.mlx5 ? create("0", "%s/ports/1/hw_counters/out_of_buffer", own)
				       : create("0", "%s/net/%s/statistics/rx_dropped", pci, interface);
	snprintf(link, sizeof(link), "%s/device", own);
	if (symlink(pci, link))
		perror("softnic: symlink");
}

void count_drops(struct device *device, unsigned count)
{
	char text[32];
	int len = snprintf(text, sizeof(text), "%020lu\n", (device->drops += count) & (model.mlx5 ? UINT32_MAX : UINT64_MAX));

	if (count && pwrite(device->drop_file, text, len, 0) != len)
		perror("softnic: counting drops");
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
	(void)status, (void)kind, (void)place;
	return remove(path);
}

__attribute__((destructor)) static void remove_tree(void)
{
	if (owner == getpid())
		nftw(root, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}
